site_name: langcode
theme:
  font: false
  features: [content.code.copy, navigation.sections]
markdown_extensions:
  - tables
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_options: {warnings: false}
            filters: ["!^_", "!^model_config$"]
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            signature_crossrefs: true
nav:
  - index.md
  - Start: [tutorial.md, glossary.md, troubleshooting.md]
  - The executor:
      [executor.md, outputs.md, time-travel.md, saving.md, previews.md, undoing-files.md, workspace.md, tools.md, remote.md, systems.md, security.md]
  - Agents:
      [models.md, agent.md, testing.md, context.md, evaluation.md, coa.md, autograms.md, autograms-reference.md]
  - Ways in: [cli.md, notebooks.md, web.md, web-api.md, web-deploying.md, mcp.md, frameworks.md, recipes.md, tracing.md]
  - Your own parts: [extending.md, own-executor.md]
  - Reference: [api.md, performance.md, architecture.md, contributing.md]

site_name: langcode
theme:
  font: false
  features: [content.code.copy, navigation.sections]
extra_css: [site.css]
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
  - Guides:
      [kernel.md, embedding.md, recipes.md, frameworks.md, notebooks.md, streaming.md,
       untrusted-code.md, undo.md, answers.md]
  - The executor: [executor.md, workspace.md, systems.md, security.md]
  - Undoing: [checkpoints.md, saving.md, undoing-files.md]
  - Agents: [agent.md, models.md, context.md, evaluation.md, coa.md, autograms.md, own-executor.md]
  - Commands: [cli.md, web.md, chat-pages.md, deploying.md]
  - More: [troubleshooting.md, api.md, performance.md, architecture.md, contributing.md]

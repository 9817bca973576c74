"""The code that runs inside a sandbox. `jupyter/_backends/sandbox/` is the host's side.

A sandbox's first process is either a fork of a template, which enters the sandbox's namespaces (`entering.py`), or a
new interpreter that bubblewrap starts. Either way it gives up its privileges and becomes the sandbox's supervisor
(`confining.py`). Two steps are taken from outside: `mounting.py` adds the user's folders to a sandbox that was started
ahead, and `cgroups.py` prepares and removes its cgroups.

In a sandbox's kernels, `explaining.py` tells a cell which limit it has hit, and `packages.py` keeps a writable place
for installed packages. `fetch.py` downloads those packages, in a second sandbox.
"""

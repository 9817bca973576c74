"""Finds out what cells did to the variables, for previews and for an agent's attempts.

`jupyter/_snapshot.py` is the host's side. This package needs no IPython, so it also works in other executors.

1. Before the code runs, `variables.survey` records a checksum (`fingerprints.py`) and a short description of each
   variable. It measures tables (`tables.py`), and lists the tables of databases (`database_contents.py`).
2. Afterwards, `variables.compare` reads the variables again. `differences.py` describes each difference in a phrase
   such as "1,200 → 1,143 rows".
3. With an exact checkpoint, the first step leaves large arrays unread, and the second reads only what may have been
   written (`large_arrays.py`). If there is any, `variables.finish` reads the same parts in a fork of the checkpoint.

A notebook's steps are compared afterwards, by their checkpoints. `outlines.py` has the quick first look at those.

Checkpoints also need to know what changed, but `_kernel/copying/` cannot use these checksums. A checkpoint must
miss no change, and must not read values that no cell could reach. A list of changes may sample a large value, but
must say what changed, and must cover values that cannot be pickled. What the two share is in
`_kernel/reachability.py`.
"""

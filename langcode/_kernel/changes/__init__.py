"""Telling what cells did to the variables. `jupyter/_snapshot.py` is the host's side. It needs no IPython."""

"""Telling what cells did to the variables. `changes/_variables.py` is the host's side. It needs no IPython."""

"""Getting whatever a cell draws to the caller, with its data. `jupyter/_output/charts.py` reads what is sent.

Nothing here imports a library. Each is adjusted when a cell imports it.
"""

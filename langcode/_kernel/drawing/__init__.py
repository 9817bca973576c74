"""Gets whatever a cell draws to the caller, together with the data behind it.

`displays.py` is the entry point. It makes sure that each picture is displayed once, whether the cell showed it
or saved it to a file. It also puts the data of a figure or a DataFrame in the display's metadata: `axes.py`
reads a matplotlib figure, `helper_lines.py` leaves out its error bars, and `values.py` makes the values fit in
JSON. On the host, `jupyter/_output/charts.py` reads that data. `fonts.py` finds fonts for labels that matplotlib's
own font cannot draw.

No plotting library is imported here. Each one is patched when a cell imports it.
"""

"""The cell magics `%%ask` and `%%isolated`.

In a stock kernel, `%load_ext langcode` adds both (`magics.py`). They run code in a *second kernel*
(`second_kernel.py`), so that a hang or a crash cannot cost the notebook its own variables.

Both read their first line with `arguments.py`, and ask through `question.py`. `live_view.py` shows the work as it
happens, and `added_cells.py` decides whether the answer's code becomes a new cell.

"""

"""The cell magics `%%ask` and `%%isolated`.

In a stock kernel, `%load_ext langcode` adds both (`magics.py`). They run code in a *second kernel*
(`second_kernel.py`), so that a hang or a crash cannot cost the notebook its own variables.

In the langcode kernel, `%%ask` is a command of the front process, and works on the notebook's *live* variables
(`live_ask.py`). Its settings, and perhaps its model, are in the inner kernel (`live_settings.py`, `model_call.py`).

Both read their first line with `arguments.py`, and ask through `question.py`. `live_view.py` shows the work as it
happens, and `added_cells.py` decides whether the answer's code becomes a new cell.

The langcode kernel imports this package as it starts, so nothing slow may be imported here or in `added_cells.py`.
"""

"""matplotlib's figures reach the caller once, whether they are shown or saved, on any backend without windows."""

from __future__ import annotations

import functools
import os
import sys
import weakref
from typing import Any

from IPython.core.display_functions import display
from IPython.core.pylabtools import print_figure

from . import axes, fonts
from .outlet import Outlet, read_picture


class Figures:
    def __init__(self, outlet: Outlet) -> None:
        self._outlet = outlet
        self._figure_class: Any = ()
        self._unchanged: weakref.WeakSet[Any] = weakref.WeakSet()
        """Those that have not changed since they were last delivered, in any cell."""
        self._delivered: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
        """Those that this cell has delivered, each with its file's name less the suffix, if it was saved."""
        self._watched: weakref.WeakSet[Any] = weakref.WeakSet()
        self._shown: list[Any] = []
        self._is_drawing = False

    def install(self, module: Any) -> None:
        self._figure_class = module.Figure
        self._outlet.after_saving(module.Figure, "savefig", self._on_save)
        # Backends that have windows override this. It is behind both `plt.show` and `Figure.show`.
        sys.modules["matplotlib.backend_bases"].FigureManagerBase.show = lambda manager: self._on_show(
            manager
        )
        axes.install()
        fonts.install()
        publisher = sys.modules["IPython"].get_ipython().display_pub
        clear_output = publisher.clear_output

        def clear_and_forget(*args: Any, **kwargs: Any) -> None:
            self._delivered.clear()
            clear_output(*args, **kwargs)

        @functools.wraps(draw := module.Figure.draw)
        def note_and_draw(figure: Any, renderer: Any) -> Any:
            was_drawing, self._is_drawing = self._is_drawing, True
            try:
                return draw(figure, renderer)
            finally:
                self._is_drawing = was_drawing

        publisher.clear_output, module.Figure.draw = clear_and_forget, note_and_draw

    def is_figure(self, value: Any) -> bool:
        return issubclass(type(value), self._figure_class)

    def is_delivered(self, figure: Any) -> bool:
        return figure in self._delivered and figure in self._unchanged

    def complete(self, figure: Any, data: dict[str, Any], stem: str = "") -> dict[str, Any]:
        """Add the picture to a display's data if it has none, and return the facts."""
        if not any(kind.startswith("image/") for kind in data):
            data.update({"image/png": png} if (png := print_figure(figure, base64=True)) else {})
        charts = axes.describe_figure(figure)
        if figure not in self._watched:
            self._watched.add(figure)
            figure.stale_callback = self._watcher(figure.stale_callback)
        figure.stale = False  # Or interactive mode would draw it again, which looks like a change.
        self._unchanged.add(figure)
        self._delivered[figure] = stem
        return {"charts": charts}

    def _watcher(self, earlier: Any) -> Any:
        def on_change(figure: Any, is_stale: bool) -> None:
            # Drawing moves ticks, and saving changes the resolution and the colours, and back.
            if not self._is_drawing and not figure.canvas.is_saving():
                self._unchanged.discard(figure)
            if earlier is not None:
                earlier(figure, is_stale)

        return on_change

    def _on_save(self, figure: Any, path: str) -> None:
        stem = os.path.splitext(path)[0]
        # Not every change is reported, so a save under another name is taken for another picture.
        if self.is_delivered(figure) and self._delivered[figure] in ("", stem):
            self._outlet.publish({}, {"saved_as": path})
            figure.stale = False
        elif figure.axes or figure.images or figure.texts:
            data = {"text/plain": repr(figure), **(read_picture(path) or {})}
            self._outlet.publish(data, {**self.complete(figure, data, stem), "saved_as": path})

    def _on_show(self, manager: Any) -> None:
        self._shown.append(manager)
        display(manager.canvas.figure)

    def after_cell(self) -> None:
        """Do for every backend what the inline one does. Only a figure that was shown is closed."""
        if (pyplot := sys.modules.get("matplotlib.pyplot")) is not None and hasattr(pyplot, "close"):
            for manager in sys.modules["matplotlib._pylab_helpers"].Gcf.get_all_fig_managers():
                figure = manager.canvas.figure
                if (
                    figure.axes
                    and figure not in self._unchanged
                    and not figure.canvas.required_interactive_framework
                ):
                    display(figure)
            for manager in self._shown:
                pyplot.close(manager.canvas.figure)
            fonts.report_missing()
        self._shown.clear()
        self._delivered.clear()

"""Displays each picture that a cell shows or saves, and adds the data of charts and tables to their displays.

The data goes in the display's metadata, under "langcode", with the keys "charts", "table" and "saved_as".
matplotlib, Plotly, Altair, Pillow and tqdm are set up for a kernel that has no browser, image viewer or
widgets.
"""

from __future__ import annotations

import base64
import contextlib
import functools
import io
import os
import sys
import weakref
from collections.abc import Callable
from typing import Any

from IPython.core.display_functions import display
from IPython.core.pylabtools import print_figure

from ..shell.import_hooks import when_imported
from . import axes, fonts
from .values import describe_table

MAX_SAVED = 20
"""The most saved pictures that one cell displays. A cell that saves thousands is converting files, not plotting."""

_LONGEST_SIDE = 1_600
"""A larger Pillow image is scaled down to this many pixels when we have to encode it."""
_PLOTLY_PICTURES = ("png", "jpeg", "jpg", "svg", "pdf", "json")
"""The Plotly renderers that need no browser, and so are left as they are."""

_PICTURE_FILE_BYTES = 1 << 20
_MIME_BY_FIRST_BYTES = {b"\x89PNG": "image/png", b"\xff\xd8\xff\xe0": "image/jpeg"}


class Displays:
    """Creating this object installs all the hooks in a shell."""

    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._figures = _MatplotlibFigures(self)
        self._saved_count = 0
        self._is_saving = False
        self._format = shell.display_formatter.format
        shell.display_formatter.format = self._format_with_data
        shell.events.register("pre_run_cell", self._before_cell)
        shell.events.register("post_run_cell", self._after_cell)
        when_imported("matplotlib.figure", self._figures.install)
        when_imported("plotly.io._renderers", _use_plotly_json)
        when_imported("plotly.basedatatypes", functools.partial(_show_saved_plotly, self))
        when_imported("altair", functools.partial(_use_altair_json, self))
        when_imported("PIL.Image", functools.partial(_show_pillow, self))
        when_imported("tqdm.notebook", _use_text_bar)

    def _before_cell(self, _: object) -> None:
        self._saved_count = 0

    def _after_cell(self, _: object) -> None:
        self._figures.after_cell()
        if self._saved_count > MAX_SAVED:
            sys.stderr.write(f"[{self._saved_count - MAX_SAVED:,} more saved pictures are not shown]\n")

    def _format_with_data(self, value: Any, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        """Format a value as IPython does, but add the data of a figure or a table, and skip a repeated figure."""
        is_figure = self._figures.is_figure(value)
        if is_figure and self._figures.is_delivered(value):
            return {}, {}
        data, metadata = self._format(value, *args, **kwargs)
        with contextlib.suppress(Exception):  # If the data cannot be read, the display is still sent.
            if is_figure:
                metadata["langcode"] = self._figures.deliver(value, data)
            elif data and (table := describe_table(value)) is not None:
                metadata["langcode"] = {"table": table}
        return data, metadata

    def publish(self, data: dict[str, Any], details: dict[str, Any]) -> None:
        """Send a display. `data` is its MIME bundle, and `details` goes in its metadata."""
        self._shell.display_pub.publish(data, {"langcode": details})

    def after_saving(self, owner: Any, method: str, show: Callable[[Any, str], None]) -> None:
        """Patch a method that saves a picture, such as `Figure.savefig`, so that it then calls `show(picture, path)`.

        The method's first argument must be the file.
        """
        save = getattr(owner, method)

        @functools.wraps(save)
        def save_and_show(picture: Any, *args: Any, **kwargs: Any) -> Any:
            target = args[0] if args else kwargs.get("fname") or kwargs.get("fp") or kwargs.get("file")
            if self._is_saving:  # matplotlib saves through Pillow, for example. That is not a second picture.
                return save(picture, *args, **kwargs)
            self._is_saving = True
            try:
                result = save(picture, *args, **kwargs)
                if (path := _path_of(target)) is not None:
                    self._saved_count += 1
                    if self._saved_count <= MAX_SAVED:
                        with contextlib.suppress(Exception):  # Failing to show must not fail the save.
                            show(picture, path)
            finally:
                self._is_saving = False
            return result

        setattr(owner, method, save_and_show)


def _path_of(target: Any) -> str | None:
    """Return the path of a save's target, which may be a path, an open file or a `PdfPages`. None for a buffer."""
    for name in (target, getattr(target, "_filename", None), getattr(target, "name", None)):
        if isinstance(name, (str, os.PathLike)):
            return os.fsdecode(name)
    return None


class _MatplotlibFigures:
    """Displays each matplotlib figure once, whether it is shown, saved or left open, on any backend without windows.

    A figure is *delivered* once it has been sent to the host. It is sent again only if it changes, or if a
    later cell asks for it.
    """

    def __init__(self, displays: Displays) -> None:
        self._displays = displays
        self._figure_class: Any = ()
        self._unchanged: weakref.WeakSet[Any] = weakref.WeakSet()
        """The figures that have not changed since they were last delivered, by any cell."""
        self._delivered: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
        """The figures that this cell has delivered. Each maps to its file's path without the suffix, or to ""."""
        self._watched: weakref.WeakSet[Any] = weakref.WeakSet()
        self._shown: list[Any] = []
        self._is_drawing = False

    def install(self, module: Any) -> None:
        """Patch matplotlib. `module` is `matplotlib.figure`, which a cell has just imported."""
        self._figure_class = module.Figure
        self._displays.after_saving(module.Figure, "savefig", self._on_save)
        # Both `plt.show` and `Figure.show` call this method. Backends that open windows override it.
        manager_class = sys.modules["matplotlib.backend_bases"].FigureManagerBase
        manager_class.show = lambda manager: self._on_show(manager)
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
        """Whether this cell has already delivered the figure as it is now."""
        return figure in self._delivered and figure in self._unchanged

    def deliver(self, figure: Any, data: dict[str, Any], stem: str = "") -> dict[str, Any]:
        """Record a figure as delivered, and return its charts. If the bundle `data` has no picture, add a PNG."""
        has_picture = any(kind.startswith("image/") for kind in data)
        if not has_picture and (png := print_figure(figure, base64=True)):
            data["image/png"] = png
        charts = axes.describe_figure(figure)
        if figure not in self._watched:
            self._watched.add(figure)
            figure.stale_callback = self._change_callback(figure.stale_callback)
        figure.stale = False  # Otherwise interactive mode redraws the figure, which looks like a change.
        self._unchanged.add(figure)
        self._delivered[figure] = stem
        return {"charts": charts}

    def _change_callback(self, earlier: Any) -> Any:
        """Return a `stale_callback` that records a change to the figure, and then calls the earlier callback."""

        def on_change(figure: Any, is_stale: bool) -> None:
            # Drawing moves ticks, and saving briefly changes the resolution and colours. Neither is a real change.
            if not self._is_drawing and not figure.canvas.is_saving():
                self._unchanged.discard(figure)
            if earlier is not None:
                earlier(figure, is_stale)

        return on_change

    def _on_save(self, figure: Any, path: str) -> None:
        stem = os.path.splitext(path)[0]
        # matplotlib does not report every change. So a save under a new name counts as a new picture, but
        # "plot.pdf" after "plot.png" does not.
        if self.is_delivered(figure) and self._delivered[figure] in ("", stem):
            self._displays.publish({}, {"saved_as": path})
            figure.stale = False
        elif figure.axes or figure.images or figure.texts:
            data = {"text/plain": repr(figure), **(_read_picture(path) or {})}
            self._displays.publish(data, {**self.deliver(figure, data, stem), "saved_as": path})

    def _on_show(self, manager: Any) -> None:
        self._shown.append(manager)
        display(manager.canvas.figure)

    def after_cell(self) -> None:
        """Display the new or changed figures, as the inline backend does. Close those that were shown."""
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


def _use_plotly_json(module: Any) -> None:
    """Make Plotly display JSON. Its other renderers send all of plotly.js with each figure, or wait for a browser."""
    for name in list(module.renderers):
        if name not in _PLOTLY_PICTURES:
            module.renderers[name] = module.PlotlyRenderer()
    module.renderers.default = "plotly_mimetype"


def _show_saved_plotly(displays: Displays, module: Any) -> None:
    def show(figure: Any, path: str) -> None:
        displays.publish(figure._repr_mimebundle_(), {"saved_as": path})

    for method in ("write_html", "write_image"):
        displays.after_saving(module.BaseFigure, method, show)


def _use_altair_json(displays: Displays, module: Any) -> None:
    """Make Altair display JSON, also for a saved chart. Its default is HTML that loads scripts from other sites."""
    module.renderers.enable("mimetype")
    displays.after_saving(
        module.TopLevelMixin,
        "save",
        lambda chart, path: displays.publish(chart._repr_mimebundle_()[0], {"saved_as": path}),
    )


def _show_pillow(displays: Displays, module: Any) -> None:
    """Display a Pillow image when it is saved, and make `Image.show` display it instead of opening a viewer."""
    save = module.Image.save

    def picture_of(image: Any) -> dict[str, Any]:
        if max(image.size) > _LONGEST_SIDE or image.mode not in ("1", "L", "P", "RGB", "RGBA"):
            image = image.convert("RGBA")
            image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
        save(image, buffer := io.BytesIO(), "PNG")
        return {"image/png": base64.b64encode(buffer.getvalue()).decode()}

    def show_saved(image: Any, path: str) -> None:
        displays.publish(_read_picture(path) or picture_of(image), {"saved_as": path})

    displays.after_saving(module.Image, "save", show_saved)
    module.Image.show = lambda image, title=None: displays.publish(picture_of(image), {})


def _use_text_bar(module: Any) -> None:
    """Make `tqdm.notebook` print a text bar, because nothing would show its widget."""
    text = sys.modules["tqdm.std"]
    module.tqdm = module.tqdm_notebook = text.tqdm
    module.trange = module.tnrange = text.trange


def _read_picture(path: str) -> dict[str, Any] | None:
    """Return a small PNG or JPEG file as a MIME bundle, to avoid drawing it again. None for any other file."""
    if not os.path.isfile(path) or os.path.getsize(path) > _PICTURE_FILE_BYTES:
        return None
    with open(path, "rb") as file:
        content = file.read()
    is_whole = content.endswith((b"IEND\xaeB`\x82", b"\xff\xd9"))  # An open file may not be flushed yet.
    kind = _MIME_BY_FIRST_BYTES.get(content[:4]) if is_whole else None
    return None if kind is None else {kind: base64.b64encode(content).decode()}

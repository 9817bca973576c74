"""Plotly, Altair, Pillow and tqdm, set up for a kernel that has no browser, viewer or widgets."""

from __future__ import annotations

import base64
import functools
import io
import sys
from typing import Any

from ..shell.importing import when_imported
from .outlet import Outlet, read_picture

_LONGEST_SIDE = 1_600
_PLOTLY_PICTURES = ("png", "jpeg", "jpg", "svg", "pdf", "json")


def install(outlet: Outlet) -> None:
    when_imported("plotly.io._renderers", _use_plotly_json)
    when_imported("plotly.basedatatypes", functools.partial(_show_saved_plotly, outlet))
    when_imported("altair", functools.partial(_use_altair_json, outlet))
    when_imported("PIL.Image", functools.partial(_show_pillow, outlet))
    when_imported("tqdm.notebook", _use_text_bar)


def _use_plotly_json(module: Any) -> None:
    """The other renderers send all of plotly.js with each figure, or wait for a browser."""
    for name in list(module.renderers):
        if name not in _PLOTLY_PICTURES:
            module.renderers[name] = module.PlotlyRenderer()
    module.renderers.default = "plotly_mimetype"


def _show_saved_plotly(outlet: Outlet, module: Any) -> None:
    def show(figure: Any, path: str) -> None:
        outlet.publish(figure._repr_mimebundle_(), {"saved_as": path})

    for method in ("write_html", "write_image"):
        outlet.after_saving(module.BaseFigure, method, show)


def _use_altair_json(outlet: Outlet, module: Any) -> None:
    """Its default is HTML that loads scripts from other sites."""
    module.renderers.enable("mimetype")
    outlet.after_saving(
        module.TopLevelMixin,
        "save",
        lambda chart, path: outlet.publish(chart._repr_mimebundle_()[0], {"saved_as": path}),
    )


def _show_pillow(outlet: Outlet, module: Any) -> None:
    save = module.Image.save

    def picture_of(image: Any) -> dict[str, Any]:
        if max(image.size) > _LONGEST_SIDE or image.mode not in ("1", "L", "P", "RGB", "RGBA"):
            image = image.convert("RGBA")
            image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
        save(image, buffer := io.BytesIO(), "PNG")
        return {"image/png": base64.b64encode(buffer.getvalue()).decode()}

    def show_saved(image: Any, path: str) -> None:
        outlet.publish(read_picture(path) or picture_of(image), {"saved_as": path})

    outlet.after_saving(module.Image, "save", show_saved)
    module.Image.show = lambda image, title=None: outlet.publish(picture_of(image), {})


def _use_text_bar(module: Any) -> None:
    text = sys.modules["tqdm.std"]
    module.tqdm = module.tqdm_notebook = text.tqdm
    module.trange = module.tnrange = text.trange

"""Kernel sessions over HTTP: an ASGI app that streams Server-Sent Events, and a page that uses it."""

from langcode._support.extras import needs_extra

with needs_extra("web", "The web app"):
    from langcode.frontends.web._app import create_app, drain
    from langcode.frontends.web._limits import WebLimits

__all__ = ["WebLimits", "create_app", "drain"]

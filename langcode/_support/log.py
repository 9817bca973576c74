"""The library's logger. It records starts, deaths, restores and retries, and never code, output or secrets."""

import logging

log = logging.getLogger("langcode")
log.addHandler(logging.NullHandler())

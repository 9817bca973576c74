"""The library's logger. It is told of starts, deaths, restores and retries: never code, output or secrets."""

import logging

log = logging.getLogger("langcode")
log.addHandler(logging.NullHandler())

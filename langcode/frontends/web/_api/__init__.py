"""The routes of the HTTP API, with their requests and responses.

The docstrings of routes and models, and the fields' descriptions, are published in /openapi.json. A route's name is
its operation id there.
"""

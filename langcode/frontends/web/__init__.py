"""The web app: an HTTP API that runs cells and questions and streams their events, and a page that uses the API."""

# How the files work together:
#
# `_app.py` puts the app together. `_access.py` checks each request's host, origin and caller, and then a route in
# `_api/` handles it. `_page.py` serves the page, whose files are in `static/`.
#
# A route finds its session in the registry (`_registry.py`). A session (`_served_session.py`) is a kernel with an
# agent. It runs its work in a background task, which appends events (`_events.py`) to the session's log
# (`_event_log.py`). A streaming response only reads that log, so a client can disconnect and carry on later.
# `_export.py` turns the log into a notebook, and `_chat/` into the protocols of chat pages.
#
# If the server has a state folder, an idle session is *parked*: it is saved to its own folder (`_session_folder.py`)
# and its kernel ends. The next request *resumes* it, on any *worker* (server process) that shares the state folder.
# `_parking.py` does the saving and the loading, and `_shutdown.py` parks every session when the server stops.
# While one worker runs a session, the others pass its requests on to that one (`_forwarding.py`).
#
# `_user_limits.py` keeps one user from starving the others.
#
# `_settings.py` has what the *operator*, who starts the server, has set, and what a client may change. On a
# server with many users, `_separation.py` refuses the settings that would let them share files, and
# `_session_setup.py` gives each user's kernels the operator's variables and code.

from langcode._support.clear_errors import needs_extra

with needs_extra("web", "The web app"):
    from langcode.frontends.web._app import create_app
    from langcode.frontends.web._chat.ag_ui import ag_ui_stream
    from langcode.frontends.web._chat.ai_sdk import ai_sdk_stream
    from langcode.frontends.web._session_setup import SessionSetup
    from langcode.frontends.web._settings import WebLimits
    from langcode.frontends.web._shutdown import drain

__all__ = ["SessionSetup", "WebLimits", "ag_ui_stream", "ai_sdk_stream", "create_app", "drain"]

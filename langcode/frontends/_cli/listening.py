"""The socket of a command that serves HTTP."""

import socket

from langcode.errors import UsageError

_EVERY_ADDRESS = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def listen(host: str, port: int) -> tuple[socket.socket, str]:
    """A listening socket, and the URL at which this machine reaches it."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        bound = socket.create_server(address, family=family)
    except OSError as error:
        raise UsageError(
            f"Cannot listen on {host}, port {port}: {error.strerror}. Choose another --host or --port."
        ) from error
    name = _EVERY_ADDRESS.get(host, host)
    url = f"http://{f'[{name}]' if ':' in name else name}:{bound.getsockname()[1]}/"
    # asyncio turns off Nagle's algorithm, which holds events back for 40 ms, only if the protocol is named.
    return socket.socket(family, kind, protocol, bound.detach()), url

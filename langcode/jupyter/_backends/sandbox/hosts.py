"""Decides which names, addresses and ports a list such as `Sandbox(network=[...])` allows. It does no I/O."""

from __future__ import annotations

import contextlib
import ipaddress
import re
from collections.abc import Iterable
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network

from langcode.errors import UsageError

Address = IPv4Address | IPv6Address

_WEB_PORTS = (80, 443)
_ENTRY = re.compile(r"(?:\[(?P<v6>[^]]+)\]|(?P<host>[^:]+))(?::(?P<port>[0-9]{1,5}))?")
_NAME = re.compile(r"(\*\.)?([a-z0-9_-]{1,63}\.)*[a-z_][a-z0-9_-]{0,62}")
_NAT64 = IPv6Network("64:ff9b::/96")
_LOOPBACK = (IPv4Address("127.0.0.1"), IPv6Address("::1"))


@dataclass(frozen=True)
class Rule:
    """One entry of the list.

    Attributes:
        host: A name such as "api.example.com", a pattern such as "*.example.org", or a range of addresses.
        port: The allowed port. None allows ports 80 and 443.
    """

    host: str | IPv4Network | IPv6Network
    port: int | None = None

    def has_port(self, port: int) -> bool:
        return port == self.port if self.port else port in _WEB_PORTS

    def has_name(self, name: str) -> bool:
        if not isinstance(self.host, str):
            return False
        return name.endswith(self.host[1:]) if self.host.startswith("*.") else name == self.host

    def has_address(self, address: Address) -> bool:
        if isinstance(self.host, str):
            return self.host == "localhost" and address in _LOOPBACK
        return address in self.host


def parse_rule(entry: object) -> Rule:
    """Return the rule for one entry of the list, or raise a `UsageError`."""
    if isinstance(entry, str):
        with contextlib.suppress(ValueError):  # An IPv6 address without a port needs no brackets.
            return Rule(ipaddress.ip_network(entry.strip()))
        if match := _ENTRY.fullmatch(entry.strip()):
            host, port = match["v6"] or match["host"], int(match["port"]) if match["port"] else None
            if port is None or 0 < port < 1 << 16:
                with contextlib.suppress(ValueError):
                    return Rule(ipaddress.ip_network(host), port)
                if _NAME.fullmatch(name := canonical_name(host)):
                    return Rule(name, port)
    raise UsageError(
        f"Sandbox.network lists {entry!r}, which is not a host. Leave out any scheme and path, as in "
        '"api.example.com", "*.example.org", "127.0.0.1:5432" or "10.0.0.0/8:443". For every host, use network=True.'
    )


def canonical_name(host: str) -> str:
    """Return a host name in lower-case ASCII without a final dot, or "" if it is not a valid name."""
    try:
        return host.removesuffix(".").encode("idna").decode().lower()
    except UnicodeError:
        return ""


def parse_address(host: str) -> Address | None:
    """Return `host` as an IP address, or None if it is not one. "::ffff:10.1.2.3" gives the IPv4 address."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def _is_public(address: Address) -> bool:
    """Whether the address is on the public internet. An IPv6 address that wraps an IPv4 one is judged by that."""
    if isinstance(address, IPv6Address):
        wrapped = IPv4Address(address.packed[-4:]) if address in _NAT64 else address.sixtofour
        if wrapped is not None:
            return _is_public(wrapped)
        if address.is_site_local or address.is_reserved:
            return False
    return address.is_global and not address.is_multicast


class AllowedHosts:
    """Decides which connections one sandbox's proxy allows.

    Attributes:
        rules: The listed entries. A name among them may resolve only to a public address, or to a listed one.
        all_public: Whether every public address is allowed too, on ports 80 and 443.
        trusted: More entries, whose names may also resolve to private addresses, as a company's package index does.
    """

    def __init__(self, entries: Iterable[str] = (), *, all_public: bool = False) -> None:
        self.rules = [parse_rule(entry) for entry in entries]
        self.all_public = all_public
        self.trusted: list[Rule] = []

    def allows_name(self, name: str, port: int) -> bool:
        """Whether the name may be looked up in DNS. Even a look-up could leak data, as in "SECRET.evil.example"."""
        if not _NAME.fullmatch(name) or name.startswith("*"):
            return False
        if self.all_public and port in _WEB_PORTS:
            return True
        if name == "localhost" and self.allows(_LOOPBACK[0], port):
            return True
        return any(rule.has_name(name) and rule.has_port(port) for rule in (*self.rules, *self.trusted))

    def allows(self, address: Address, port: int, name: str = "") -> bool:
        """Whether a connection may go to an address. `name` is the allowed name that resolved to it, if any."""
        if any(r.has_port(port) and r.has_address(address) for r in (*self.rules, *self.trusted)):
            return True
        if any(rule.has_port(port) and rule.has_name(name) for rule in self.trusted):
            return True
        return _is_public(address) and (bool(name) or (self.all_public and port in _WEB_PORTS))

    @property
    def lists_loopback(self) -> bool:
        """Whether any entry names the host's own machine, such as "localhost:8000"."""
        return any(
            rule.host == "localhost" if isinstance(rule.host, str) else rule.host.is_loopback
            for rule in (*self.rules, *self.trusted)
        )

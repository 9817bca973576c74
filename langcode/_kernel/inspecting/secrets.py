"""Finding and masking secrets, which must not reach a model. The host imports this too.

Secrets are found in the environment and in connection strings here, and in database connections by `handles.py`.
"""

from __future__ import annotations

import os
import re
import urllib.parse
from collections.abc import Iterable

from ..text import shared_start

NAME = re.compile(r"[a-z]_?key$|token$|secret|passw|credential|auth(?!or)|authoriz|headers", re.I)
"""Matches the name of a variable that is likely to hold a secret."""
PASSWORD_NAME = re.compile(r"(password|passwd|passphrase|(^|_)(pwd|pass|pw))$", re.I)
"""Matches the name of a setting that is itself a password, as `password_file` is not."""
MASK = "<secret>"

_SHORT_NAME = re.compile(r"(^|_)(key|token|pass|pat)(_|$)|_pwd$", re.I)
_URL_PASSWORD = re.compile(r"://[^/\s:@]*:([^/\s@]+)@")
_DATABASE_URL = re.compile(r"(?<![\w+])(?!https?:|s?ftps?:|wss?:)[\w+]+://[^/\s:]*:([^\s'\"]{1,2000})@")
_CONNECTION_STRING = re.compile(r"\b(host|server|dsn|dbname|database|user|uid)=|://", re.I)
_PASSWORD_SETTING = re.compile(
    r"""\b(?:password|passwd|pwd)=(?:\\?'([^'\n]*?)\\?'|"([^"\n]*)"|\{([^}\n]*)\};|([^\s;&'"]+))""", re.I
)
_PLACEHOLDER = re.compile(rf"\*+|xxx|%s|\$?\{{.*\}}|{MASK}")
_BEFORE_PASSWORD = r"""(?i:password|passwd|pwd)['"]?\s?[=:]\s?b?['"]?"""
_PREFIX_CHARS = 12
"""A secret that some display has cut short is still masked if this many of its first characters are there."""
_SHORTEST = 6
"""Shorter values in the environment, such as "true", are settings, unless they are known to be passwords."""


def values() -> list[str]:
    """Return the values of environment variables whose names suggest a secret, and any passwords in URLs there."""
    found: list[str] = []
    passwords: list[str] = []
    for name, value in os.environ.items():
        if name in ("PGPASSWORD", "MYSQL_PWD"):
            passwords.append(value)
        elif NAME.search(name) or _SHORT_NAME.search(name):
            found.append(value)
        passwords += [*_URL_PASSWORD.findall(value), *passwords_in(value)]
    found = [value for value in found if len(value) >= _SHORTEST and not _is_path(value)]
    return with_url_forms([*found, *passwords])


def passwords_in(text: str) -> list[str]:
    """Return the passwords in the text's database URLs, and in connection strings such as "host=db password=..."."""
    found: list[str] = []
    for line in text.splitlines() if "://" in text or "=" in text else ():
        for password in _DATABASE_URL.findall(line) if "://" in line else ():
            # A password may have an `@` in it, and so may what follows the host.
            found += [password, password.partition("@")[0]]
            found += map(urllib.parse.unquote, found[-2:])
        for setting in _PASSWORD_SETTING.finditer(line) if _CONNECTION_STRING.search(line) else ():
            # In a call such as `connect(host=host, password=word)`, what has no quotes is a variable's name.
            if not (setting[4] and line[: setting.start()].rstrip().endswith((",", "("))):
                password = setting[setting.lastindex or 0]
                found += [password, urllib.parse.unquote(password)] if "://" in line else [password]
    return [each for each in dict.fromkeys(found) if each and not _PLACEHOLDER.fullmatch(each)]


def with_url_forms(passwords: Iterable[str]) -> list[str]:
    """Return the passwords, and each as the usual ways of writing a URL would quote it."""
    forms = []
    for password in filter(None, passwords):
        data = password.encode(errors="replace")
        forms += [password, urllib.parse.quote_plus(data)]
        forms += (urllib.parse.quote(data, safe) for safe in ("", "/", " +"))
    return list(dict.fromkeys(forms))


def _is_path(value: str) -> bool:
    """Whether the value is an existing path. GOOGLE_APPLICATION_CREDENTIALS, for one, only says where a secret is."""
    return os.path.isabs(value) and os.path.exists(value)


def mask(text: str, secrets: Iterable[str] | None = None) -> str:
    """Replace each secret in the text with `MASK`, even if `repr` has escaped it or its end is cut off.

    By default, the secrets are those in this process's environment. A short word or number, such as "test" or
    "1234", is masked only where it stands as a password or alone in a line, since it would garble other text.
    """
    for secret in sorted(values() if secrets is None else secrets, key=len, reverse=True):
        if len(secret) < _SHORTEST or (len(secret) < _PREFIX_CHARS and secret.isalpha()):
            text = _mask_short(text, secret) if secret in text else text
            continue
        text = text.replace(secret, MASK).replace(repr(secret)[1:-1], MASK)
        first, *rests = text.split(secret[:_PREFIX_CHARS])
        tails = (rest[shared_start(rest, secret[_PREFIX_CHARS:]) :] for rest in rests)
        text = MASK.join([first, *tails])
    return text


def _mask_short(text: str, secret: str) -> str:
    word = re.escape(secret)
    if len(secret) >= _SHORTEST:  # A word such as "postgres", which must not spoil "postgresql".
        return re.sub(rf"{MASK}|{word}(?![a-z])", MASK, text)
    if len(secret) > 3 and not (secret.isalpha() or secret.isdigit()):
        return re.sub(rf"(?<!\w){word}(?!\w)", MASK, text)
    for pattern in (rf"(:){word}(?=@)", rf"({_BEFORE_PASSWORD}){word}(?!\w)", rf"(?m)^('?){word}(?='?$)"):
        text = re.sub(pattern, rf"\1{MASK}", text)
    return text

"""A site's robots.txt, read by RFC 9309. `urllib.robotparser` knows neither wildcards nor longest match."""

import fnmatch
import re
from urllib.parse import unquote

USER_AGENT = "langcode"
MAX_BYTES = 500 * 2**10


class Robots:
    """The rules that apply to langcode: those under its own name, or else those under `*`."""

    def __init__(self, text: str = "") -> None:
        groups: dict[str, list[tuple[str, str]]] = {}
        agents: set[str] = set()
        is_naming_agents = False
        for line in text.splitlines():
            field, _, value = (part.strip() for part in line.partition("#")[0].partition(":"))
            if (field := field.lower()) == "user-agent":
                agent = value.lower().partition("/")[0]
                agents = (agents if is_naming_agents else set()) | ({agent} & {USER_AGENT, "*"})
                groups.setdefault(agent, [])
                is_naming_agents = True
            elif field in ("allow", "disallow", "crawl-delay"):
                is_naming_agents = False
                for agent in agents if value else ():
                    groups[agent].append((field, value))
        lines = groups.get(USER_AGENT, groups.get("*", []))
        delays = [value for field, value in lines if field == "crawl-delay"]
        self.delay_seconds = float(delays[0]) if delays and re.fullmatch(r"\d+(\.\d+)?", delays[0]) else 0.0
        rules = [(len(path), field == "allow", path) for field, path in lines if field != "crawl-delay"]
        self._rules = [(_pattern(path), allows) for _, allows, path in sorted(rules, reverse=True)]

    def allows(self, path: str) -> bool:
        """Whether a path, with its query, may be requested. The longest rule that matches decides."""
        return next((allows for pattern, allows in self._rules if pattern.match(unquote(path))), True)


def _pattern(path: str) -> re.Pattern[str]:
    """fnmatch writes a pattern that stays quick however many stars there are."""
    glob = re.sub(r"[?[]", r"[\g<0>]", unquote(path))
    return re.compile(fnmatch.translate(glob[:-1] if path.endswith("$") else f"{glob}*"))

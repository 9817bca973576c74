"""What a release promises: the part of langcode's surface that its manual shows.

At a release, store it: `python -m tests.released.manual > tests/released/VERSION.json`.
"""

import inspect
import pkgutil
import re

from tests.released.surface import PROTOCOLS, ROOT, as_json, describe_surface


class Manual:
    """The written pages, together with the API reference that is built from the docstrings."""

    def __init__(self, markdown):
        self.code = "\n".join(re.findall(r"(?s)```.*?\n```|`[^`]+`", markdown))

    def promises(self, surface):
        """The entries of `surface` that the manual shows."""
        kept = {}
        for path, entry in surface.items():
            if not path.startswith("langcode."):
                # A required field cannot be left out, so it is a promise even if no page names it.
                if entry.get("required") or self._shows_last_word(path):
                    kept[path] = entry
                continue
            owner_path, _, name = path.rpartition(".")
            owner = pkgutil.resolve_name(owner_path)
            if inspect.isclass(owner):
                if self._shows_member(owner, name):
                    kept[path] = entry
            elif "parameters" in entry and self._hides_constructor(getattr(owner, name)):
                kept[path] = {}
            else:
                kept[path] = entry
        return kept

    def _shows(self, word):
        return re.search(rf"(?<![\w-]){re.escape(word)}(?![\w-])", self.code, re.IGNORECASE) is not None

    def _shows_last_word(self, path):
        """For a command, flag, route, field or MCP tool, such as "$ langcode run --json"."""
        return self._shows(re.split(r"[ /]", path.removesuffix("/{}"))[-1])

    def _shows_member(self, cls, name):
        """The reference shows a member that has a docstring, or that its class's docstring lists."""
        member = inspect.getattr_static(cls, name, None)
        if name.startswith("test_"):  # The conformance suite's cases are run, and not called.
            return False
        if name in PROTOCOLS or re.search(rf"(?m)^ +{name}:", cls.__doc__ or ""):
            return True
        is_callable = inspect.isroutine(member) or isinstance(member, property)
        return bool(is_callable and getattr(cls, name).__doc__) or self._shows(name)

    def _hides_constructor(self, value):
        """Users only receive a class such as `Attempt`, unless a page calls it or it documents its arguments."""
        return (
            inspect.isclass(value)
            and not re.search(rf"\b{value.__name__}\(", self.code)
            and "Args:" not in (value.__doc__ or "")
        )


if __name__ == "__main__":
    pages = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    manual = Manual("\n".join(page.read_text("utf-8") for page in pages))
    print(as_json(manual.promises(describe_surface())))

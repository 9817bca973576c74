"""Which of a kernel's clients have run cells, so that a restore never undoes anyone else's."""

from __future__ import annotations

import os
import uuid
from typing import Any

from ..transfer.wire import Refusal
from .mentions import Mentions
from .variables import listed_variables

Lineage = dict[str, int]
"""For each kernel that a state has been in, by its name, how many cells had run there when the state left it."""


class Clients:
    """Counts the cells of one kernel, and knows each client by the session id in its requests.

    A silent request, such as a variable inspector's, counts only if it binds or deletes a variable.

    Attributes:
        inherited: The lineage of the copy that was last restored here.
    """

    def __init__(self, shell: Any, mentions: Mentions) -> None:
        self._shell, self._name, self._count = shell, uuid.uuid4().hex, 0
        self._latest: dict[object, int] = {}
        self._ran_unheard = shell.execution_count > 1
        self._request: tuple[object, dict[str, int]] | None = None
        self.inherited: Lineage = {}
        shell.events.register("pre_run_cell", lambda *_: self._count_cell(self._client()))
        mentions.on_code.append(lambda _: self._begin_request())
        mentions.on_expressions.append(self._begin_request)
        mentions.on_request_end.append(self._end_request)
        if hasattr(os, "register_at_fork"):  # A kernel that is forked has one client, under a new id.
            os.register_at_fork(after_in_child=self._forget)

    def lineage(self) -> Lineage:
        """For a copy that is taken now."""
        return {**self.inherited, self._name: self._count}

    def check(self, lineage: Lineage, is_attached: bool) -> None:
        """Raise `Refusal` unless the asking client has run every cell since the copy with this lineage."""
        since, asking = lineage.get(self._name, 0), self._client()
        if any(client != asking and number > since for client, number in self._latest.items()):
            raise Refusal(
                "someone else has run a cell in this kernel since the checkpoint, and it would be undone too"
            )
        if is_attached and self._ran_unheard and self._name not in lineage:
            raise Refusal(
                "this kernel has restarted since the checkpoint, and the cells that have run in it since may be "
                "someone else's"
            )

    def _client(self) -> object:
        return self._shell.kernel.get_parent("shell").get("header", {}).get("session")

    def _count_cell(self, client: object) -> None:
        self._count += 1
        self._latest[client] = self._count

    def _begin_request(self) -> None:
        if self._request is not None and self._request[0] != self._client():
            self._end_request()  # The end of a request that fails is not heard.
        if self._request is None and self._shell.kernel.get_parent("shell").get("content", {}).get("silent"):
            self._request = self._client(), self._bindings()

    def _end_request(self) -> None:
        request, self._request = self._request, None
        if request is not None and request[1] != self._bindings():
            self._count_cell(request[0])

    def _bindings(self) -> dict[str, int]:
        return {name: id(value) for name, value in listed_variables(self._shell.user_ns).items()}

    def _forget(self) -> None:
        self._latest.clear()
        self._request = None

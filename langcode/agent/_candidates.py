"""A round with `candidates=`: the model writes several replies at once, and one of their programs stays.

The programs run one after another, each from the same variables and files. They cannot run side by side in forks,
since forks share the working folder.

Without `returns=`, the first program that passes stays. With it, each program that passes is set aside in a
checkpoint and rolled back. Their values are counted (`_voting.py`), and the winner's checkpoint is restored, so
no code runs twice.
"""

from __future__ import annotations

import secrets
from collections.abc import Sequence
from typing import Any

from langcode._support.loops import call_user
from langcode._support.streams import Emit, discard
from langcode.agent._attempt import AttemptLoop
from langcode.agent._events import AgentEvent, AttemptStarted, CheckFinished, SolutionWritten
from langcode.agent._prompts.prompts import Brief
from langcode.agent._records import NOT_RUN, VOTE, Attempt, Verdict
from langcode.agent._rollback import Rollback, bring_back, leaves_same_start, set_aside
from langcode.agent._voting import describe_disagreement, tally
from langcode.errors import CheckpointError
from langcode.jupyter._adapter import ExecutorAdapter, release

_NOT_UNDONE = "An earlier candidate could not be fully undone."


class CandidateLoop(AttemptLoop):
    """An `AttemptLoop` that can also try several programs for one attempt."""

    async def _carry_out_candidates(
        self, candidates: Sequence[Attempt], brief: Brief, executor: ExecutorAdapter
    ) -> None:
        """Take a round's candidates from the model's replies to their ends.

        Their events would be mixed up if they were streamed, so they are sent at the end, candidate by candidate.
        """
        for attempt in candidates:
            await self._get_approval(attempt, discard)
            if attempt.solution is not None:
                await self._before_checks(brief, attempt.solution)
        programs = [attempt for attempt in candidates if attempt.solution is not None]
        async with executor.hold(self.conversation.seconds) as held:
            if self.returns is None:
                await self._try_in_turn(programs, held)
            else:
                await self._hold_vote(programs, held)
        for attempt in candidates:
            await self._emit_events(attempt, self.emit)

    async def _try_in_turn(self, candidates: Sequence[Attempt], held: ExecutorAdapter) -> None:
        """Try each candidate until one stays."""
        for at, attempt in enumerate(candidates):
            async with self._undoable(attempt, held) as rollback:
                await self._check(attempt, held, discard, rollback, _seed(at))
                await self._keep_if_good(attempt, held, discard, rollback)
            if not rollback.is_wanted or any(each.check == "review" for each in attempt.verdicts):
                return self._skip(candidates[at + 1 :], "Another candidate passed first.")
            if not self._can_go_on(attempt, rollback):
                return self._skip(candidates[at + 1 :], _NOT_UNDONE)
        return None

    async def _hold_vote(self, candidates: Sequence[Attempt], held: ExecutorAdapter) -> None:
        """Try every candidate, and keep the one whose value most of them gave.

        A candidate that passes and cannot be undone, as after a call of a tool that writes, ends the vote and is
        the winner. Otherwise the next candidate would make that call a second time.
        """
        points: dict[int, Any] = {}
        irreversible = None
        try:
            for at, attempt in enumerate(candidates):
                async with self._undoable(attempt, held) as rollback:
                    await self._check(attempt, held, discard, rollback, _seed(at))
                    if attempt.passed and (point := await set_aside(held, rollback)) is not None:
                        points[attempt.candidate] = point
                    elif attempt.passed:
                        self._skip(candidates[at + 1 :], _NOT_UNDONE)
                        groups = await call_user(tally, [each for each in candidates if each.passed])
                        await self._elect(attempt, candidates, groups, held, rollback, ends_vote=True)
                        return
                if attempt.passed and not attempt.rolled_back:
                    irreversible = attempt
                if irreversible or not self._can_go_on(attempt, rollback):
                    self._skip(candidates[at + 1 :], _NOT_UNDONE)
                    break
            if voters := [each for each in candidates if each.passed]:
                # In a chat there may be no value yet, if the candidates only looked at the data.
                groups = await call_user(tally, voters)
                winner = irreversible or (groups[0][0] if groups else voters[0])
                async with self._undoable(winner, held) as rollback:
                    await self._restore_candidate(winner, points[winner.candidate], held)
                    await self._elect(
                        winner, candidates, groups, held, rollback, ends_vote=bool(irreversible)
                    )
        finally:
            for point in points.values():
                await release(point)
            # A stop may come before the count. A candidate that was rolled back must not then count as passed.
            self._unchecked += [each for each in candidates if each.failure is None and each.rolled_back]

    async def _restore_candidate(self, attempt: Attempt, point: Any, held: ExecutorAdapter) -> None:
        try:
            self.notes += await bring_back(attempt, point, held)
        except CheckpointError as error:
            feedback = f"The code passed, but was rolled back and could not be restored. {error}"
            attempt.verdicts.append(Verdict(False, feedback, check="restore"))

    async def _elect(
        self,
        winner: Attempt,
        candidates: Sequence[Attempt],
        groups: Sequence[Sequence[Attempt]],
        held: ExecutorAdapter,
        rollback: Rollback,
        *,
        ends_vote: bool,
    ) -> None:
        """Fail the other candidates that passed, and keep the winner, whose effects are now in the kernel."""
        warnings = describe_disagreement(winner, groups)
        if ends_vote and len(candidates) > 1:
            warnings.append(
                f"Candidate {winner.candidate} could not be undone, so it was kept without a vote."
            )
        for attempt in candidates:
            if attempt.passed and attempt is not winner:
                attempt.verdicts.append(
                    Verdict(False, f"Candidate {winner.candidate} was chosen.", check=VOTE)
                )
        await self._keep_if_good(winner, held, discard, rollback, warnings)

    def _can_go_on(self, attempt: Attempt, rollback: Rollback) -> bool:
        """Whether the next candidate may run, now that this one has been rolled back."""
        if not rollback.covers_files:
            self.notes.append("Files that other candidates wrote may remain: no checkpoint covered them.")
        return leaves_same_start(attempt, rollback)

    def _skip(self, candidates: Sequence[Attempt], reason: str) -> None:
        for attempt in candidates:
            self._mark_checked(attempt)
            attempt.verdicts.append(Verdict(False, reason, check=NOT_RUN))

    async def _emit_events(self, attempt: Attempt, emit: Emit[AgentEvent]) -> None:
        """Send the events of an attempt that has already ended."""
        await emit(AttemptStarted(attempt=attempt.number, candidate=attempt.candidate))
        if attempt.solution is not None:
            await emit(SolutionWritten(solution=attempt.solution))
        for verdict in attempt.verdicts:
            if verdict.check == "execution" and attempt.result:
                for event in attempt.result.events:
                    await emit(event)
            await emit(CheckFinished(verdict=verdict))
        await emit(self._finished_event(attempt))


def _seed(position: int) -> int | None:
    """A rollback restores the random generators, so without a seed all candidates would draw the same numbers."""
    return secrets.randbits(32) if position else None

"""`RestoreReport`: what a restore could not undo."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

_NAMED = 8


@dataclass(frozen=True)
class RestoreReport:
    """What a restore could not undo. Test `complete` to learn whether it undid everything.

    `str(report)` gives the same in words. It is empty if everything went back and no file was set aside.

    Attributes:
        missing: Variables that could not be copied and no longer exist, each with the reason.
        uncopied: Variables that could not be copied and still exist, but that the undone cells may have changed.
        files_left: Files that the cells changed, or may have changed, and that were not put back, with the reasons.
        kept: Files that someone other than the cells may have written. Each maps to the path where the version that
            is no longer in place has been saved.
        remaining: A sentence for each other effect of the cells that stays, such as a call of a tool that writes.
    """

    missing: Mapping[str, str] = field(default_factory=dict)
    uncopied: Mapping[str, str] = field(default_factory=dict)
    files_left: Mapping[str, str] = field(default_factory=dict)
    kept: Mapping[str, str] = field(default_factory=dict)
    remaining: tuple[str, ...] = ()

    @property
    def complete(self) -> bool:
        """Whether nothing that the cells did remains, and nothing that was there before them is missing."""
        return not (self.missing or self.uncopied or self.files_left or self.remaining)

    def __or__(self, other: RestoreReport) -> RestoreReport:
        """Both reports as one."""
        return RestoreReport(
            {**self.missing, **other.missing},
            {**self.uncopied, **other.uncopied},
            {**self.files_left, **other.files_left},
            {**self.kept, **other.kept},
            tuple(dict.fromkeys(self.remaining + other.remaining)),
        )

    def __str__(self) -> str:
        def listing(title: str, reasons: Mapping[str, str]) -> list[str]:
            return [f"{title}: {list_reasons(reasons)}."] if reasons else []

        return " ".join(
            [
                *listing("These could not be copied, and are missing", self.missing),
                *listing("These could not be copied, and were not rolled back", self.uncopied),
                *listing("These files were left as they are", self.files_left),
                *self.remaining,
                *listing(
                    "Someone else may have written these files, so their other version is kept", self.kept
                ),
            ]
        )


def list_reasons(reasons: Mapping[str, str]) -> str:
    """The first few names, each with its reason."""
    named = [f"{name} ({reason.rstrip('.')})" for name, reason in list(reasons.items())[:_NAMED]]
    if len(reasons) > _NAMED:
        named.append(f"and {len(reasons) - _NAMED:,} more")
    return ", ".join(named)

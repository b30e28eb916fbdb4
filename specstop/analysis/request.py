"""Which matrices are wanted, at which checkpoints."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from specstop.checkpoints.candidates import Candidate
from specstop.checkpoints.positions import arrange
from specstop.checkpoints.selection import Target, choose, is_pattern, match

T = TypeVar("T")


@dataclass(frozen=True)
class Request:
    """One matrix (None for the default), or all that match some patterns."""

    matrix: str | None = None
    patterns: tuple[str, ...] = ()
    every: int = 1
    at: int | None = None

    @classmethod
    def of(cls, matrix: str | None, at: int | None = None) -> "Request":
        """From --matrix, which may hold a pattern."""
        return (
            cls(patterns=(matrix,), at=at) if matrix and is_pattern(matrix) else cls(matrix, at=at)
        )

    @property
    def is_default(self) -> bool:
        return not self.matrix and not self.patterns

    def among(self, offered: Sequence[Target]) -> list[Target]:
        return match(self.patterns, offered) if self.patterns else [choose(self.matrix, offered)]

    def thin(self, checkpoints: list[T]) -> list[T]:
        return checkpoints[:: self.every]

    def worth_reading(self, candidates: list[Candidate]) -> list[Candidate]:
        """In order, without what `at` or `every` would discard where the names suffice to tell."""
        numbered = [candidate for candidate in candidates if candidate.numbered]
        _, places, guessed = arrange([candidate.stamp for candidate in numbered])
        pairs = sorted(zip(places, numbered, strict=True), key=lambda pair: pair[0].time)
        ordered = [candidate for _, candidate in pairs]
        if self.every > 1 and ordered:
            return self.thin(ordered)
        # A trainer_state.json may show that the run counts epochs, though the names count steps.
        sides = {file.name for candidate in numbered for file in candidate.side_files}
        at = [candidate for place, candidate in pairs if place.position == self.at]
        if self.at is not None and at and not guessed and "trainer_state.json" not in sides:
            return at
        return ordered + [candidate for candidate in candidates if not candidate.numbered]

"""What every rule is, and the one sign that several share."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from specstop.rules.timeline import Timeline
from specstop.rules.verdict import Status, Verdict

LOST = 2  # checkpoints in a row; one alone may be a faulty save


@dataclass(frozen=True)
class Plan:
    """What a trainer's settings will give over the whole run, and the names of two of them."""

    looks: float
    passes: float
    entries: float  # of the training loss
    looks_setting: str
    entries_setting: str


class Rule(ABC):
    name: str
    works_without_weights = False
    reads_weights = True
    revises = False  # with the whole run known, it may take back a stop that it gave live

    @abstractmethod
    def decide(self, timeline: Timeline) -> Verdict: ...

    @abstractmethod
    def why_idle(self, plan: Plan) -> str | None:
        """What to change, if it could never give a stop in time."""

    def may_keep(self, timeline: Timeline) -> list[float]:
        """The times so far that a later stop may name, beside that of the verdict now."""
        return [checkpoint.time for checkpoint in timeline.checkpoints[-1:]]

    def x_min(self, timeline: Timeline) -> float:
        """The threshold of the indicator that is shown beside its verdict."""
        return timeline.phases.x_min

    def peak_x_min(self, timeline: Timeline) -> float:
        """That of the paper's peak."""
        return timeline.papers_x_min


def lost_weights(timeline: Timeline) -> Verdict | None:
    if len(timeline.lost) < LOST or not timeline.checkpoints:
        return None
    reason = (
        f"The weights have held NaN or infinite values since {timeline.label(timeline.lost[0])}."
    )
    return timeline.verdict(Status.STOP, "diverged", reason, timeline.checkpoints[-1])

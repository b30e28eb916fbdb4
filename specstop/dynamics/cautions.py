"""Signs in a run that went with a poor recommendation in the study (docs/evidence.md)."""

from collections.abc import Iterator

from specstop.dynamics.rules import Decision
from specstop.dynamics.trajectory import Trajectory
from specstop.settings import Settings


def cautions(run: Trajectory, decision: Decision, settings: Settings) -> Iterator[str]:
    yield from ()

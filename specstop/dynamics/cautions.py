"""Signs in a run that went with a poor recommendation in the study (docs/evidence.md)."""

from specstop.dynamics.rules import Decision, Status
from specstop.dynamics.trajectory import Trajectory
from specstop.settings import Settings

GROWTH = 1.2


def cautions(run: Trajectory, decision: Decision, settings: Settings) -> dict[str, str]:
    """A sentence for each sign that the run shows, by the sign's name."""
    phases, outcome, found = decision.phases, decision.outcome, {}
    if outcome.status is Status.INCONCLUSIVE:
        return {}
    if settings.rule == "peak":
        saturation = decision.seen if phases.third is None else phases.third
        if (
            outcome.chosen is not None
            and run.points[outcome.chosen].time < run.points[saturation - 1].time / 2
        ):
            found["early peak"] = (
                "The spectrum kept moving long after this peak. "
                "In our study such peaks lay far above the best loss."
            )
        return found
    if phases.growth > GROWTH:
        found["growing"] = (
            f"The eigenvalues grew {phases.growth - 1:.0%} over the last third. "
            "In our study some such runs were overfitting."
        )
    if outcome.status is Status.STOP and phases.second in (0, 1):
        found["unseen start"] = (
            "The tail had formed by the second checkpoint, as in our study's worst stops."
        )
    return found

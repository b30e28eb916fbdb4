"""Stop when the validation metric has stopped improving. Also what `auto` reads in that metric."""

import numpy as np

from specstop.rules.rule import LATEST, Decision, Plan, Rule
from specstop.rules.timeline import Timeline
from specstop.rules.verdict import Measurement, Status
from specstop.run.metric import Metric
from specstop.run.run import Needs

IMPROVING = 0.005  # the share that the latest evaluations must gain on the earlier ones
WORSENING = 0.02  # the share by which the latest must be off the best, for a caution


class ValidationRule(Rule):
    name = "validation"
    needs = Needs(validation=True, reads_validation=True)

    @property
    def urgent(self) -> bool:
        return self.decide().stops

    def why_idle(self, plan: Plan) -> str | None:
        if plan.evaluations > (patience := self.timeline.settings.patience):
            return None
        return f"this rule needs more than {patience} evaluations and gets {int(plan.evaluations)}"

    def decide(self) -> Decision:
        if lost := self.weights_not_finite():
            return lost
        if (metric := self.timeline.metric) is None:
            advice = "Pass its log with --metrics FILE, or name its column with --metric NAME."
            return Decision(Status.INCONCLUSIVE, "no_validation", "There is no metric yet.", advice)
        waited, patience = len(metric.times) - 1 - metric.best, self.timeline.settings.patience
        stops, best = waited >= patience, self.timeline.clock.label(metric.times[metric.best])
        return Decision(
            Status.STOP if stops else Status.CONTINUE,
            "validation_stalled" if stops else "validation_improving",
            f"{metric.name} was best at {best}, and {waited} evaluations since have not bettered "
            f"it (patience {patience}).",
            keep=LATEST,
            by_validation=True,
        )


def improvement(metric: Metric) -> Measurement | None:
    """What the latest evaluations have gained, if that is clear and has not been lost again."""
    costs = metric.costs(metric.values)
    if len(costs) < 2 or not np.isfinite(costs[-1]):
        return None
    recent = min(len(costs) - 1, max(2, len(costs) // 4))
    before, best = costs[:-recent].min(), costs[-recent:].min()
    scale = abs(before if np.isfinite(before) else best) or 1.0
    gain = min(1.0, float(before - best) / scale)
    holds = costs[-1] - best <= IMPROVING * scale or costs[-1] < (before + best) / 2
    return Measurement("validation_gain", gain, IMPROVING) if gain > IMPROVING and holds else None


def worsening(metric: Metric, timeline: Timeline) -> tuple[str, ...]:
    """A caution, if the latest evaluation is clearly off the best."""
    best, latest = metric.values[metric.best], metric.values[-1]
    if abs(latest - best) <= WORSENING * abs(best):
        return ()
    when = timeline.clock.label(metric.times[metric.best])
    return (
        f"{metric.name} has worsened from {best:.4g} at {when} to {latest:.4g}. "
        "Only --rule validation ends a job for that.",
    )


RULE = ValidationRule

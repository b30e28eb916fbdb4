"""The paper's rule: stop where the indicator is largest."""

from dataclasses import replace

from specstop.rules.past import Past
from specstop.rules.rule import Plan, Rule, lost_weights
from specstop.rules.verdict import Status, Verdict

PLATEAU_NOTE = "specstop detects a plateau, not overfitting."
EARLY = (
    "The spectrum kept moving long after this peak. "
    "In our study such peaks lay far above the best loss."
)


class Peak(Rule):
    name = "peak"
    revises = True

    def x_min(self, past: Past) -> float:
        return past.phases.x_min if past.settings.x_min == "auto" else past.papers_x_min

    peak_x_min = x_min

    def why_idle(self, plan: Plan) -> str | None:
        return (
            f"there is no look before the end; lower {plan.looks_setting}"
            if plan.looks < 2
            else None
        )

    def decide(self, past: Past) -> Verdict:
        x_min = self.x_min(past)
        index = past.peak(x_min)
        if (peak := past.if_positive(index, x_min)) is None or index is None:
            reason = (
                "The indicator is never positive: no checkpoint follows a power law at this x_min."
            )
            return lost_weights(past) or past.verdict(
                Status.INCONCLUSIVE, "indicator_never_positive", reason
            )
        since = len(past.points) - 1 - index
        if since < past.patience:
            stood = f"has stood for only {since} of {past.patience} checkpoints"
            reason = (
                f"The indicator's peak {stood if since else 'is the latest'}, so it may still rise."
            )
            verdict = lost_weights(past) or past.verdict(
                Status.CONTINUE, "peak_not_passed", reason, peak
            )
        else:
            reason = (
                f"The indicator peaked at {past.label(peak.place)}, and no later one exceeds it."
            )
            verdict = replace(
                past.verdict(Status.STOP, "peak_passed", f"{reason} {PLATEAU_NOTE}", peak),
                known_at=past.points[index + past.patience].place.position,
            )
        moving_until = past.points[(past.phases.third or 0) - 1].place.time
        return replace(verdict, cautions=(EARLY,) * (peak.place.time < moving_until / 2))

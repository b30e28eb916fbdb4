"""The paper's rule: stop where the indicator is largest."""

from dataclasses import replace

from specstop.rules.rule import Plan, Rule, lost_weights
from specstop.rules.timeline import Timeline
from specstop.rules.verdict import Status, Verdict

PLATEAU_NOTE = "specstop detects a plateau, not overfitting."
EARLY = (
    "The spectrum kept moving long after this peak. "
    "In our study such peaks lay far above the best loss."
)


class Peak(Rule):
    name = "peak"
    revises = True

    def x_min(self, timeline: Timeline) -> float:
        return timeline.phases.x_min if timeline.settings.x_min == "auto" else timeline.papers_x_min

    peak_x_min = x_min

    def why_idle(self, plan: Plan) -> str | None:
        return (
            f"there is no look before the end; lower {plan.looks_setting}"
            if plan.looks < 2
            else None
        )

    def decide(self, timeline: Timeline) -> Verdict:
        x_min = self.x_min(timeline)
        index = timeline.peak(x_min)
        if (peak := timeline.if_positive(index, x_min)) is None or index is None:
            reason = (
                "The indicator is never positive: no checkpoint follows a power law at this x_min."
            )
            return lost_weights(timeline) or timeline.verdict(
                Status.INCONCLUSIVE, "indicator_never_positive", reason
            )
        since = len(timeline.checkpoints) - 1 - index
        if since < timeline.patience:
            stood = f"has stood for only {since} of {timeline.patience} checkpoints"
            reason = (
                f"The indicator's peak {stood if since else 'is the latest'}, so it may still rise."
            )
            verdict = lost_weights(timeline) or timeline.verdict(
                Status.CONTINUE, "peak_not_passed", reason, peak
            )
        else:
            reason = (
                f"The indicator peaked at {timeline.label(peak.at)}, and no later one exceeds it."
            )
            verdict = replace(
                timeline.verdict(Status.STOP, "peak_passed", f"{reason} {PLATEAU_NOTE}", peak),
                known_at=timeline.checkpoints[index + timeline.patience].position,
            )
        moving_until = timeline.checkpoints[(timeline.phases.third or 0) - 1].time
        return replace(verdict, cautions=(EARLY,) * (peak.time < moving_until / 2))

"""Stop when the spectrum has saturated."""

import math
from dataclasses import replace

from specstop.rules.peak import PLATEAU_NOTE
from specstop.rules.phases import MIN_CHECKPOINTS, SETTLED, STREAK, X_MIN_RISE
from specstop.rules.rule import Plan, Rule, lost_weights
from specstop.rules.timeline import Timeline
from specstop.rules.verdict import Measurement, Status, Verdict

OBSTACLES = {
    "tail": "The tail is a stable power law and x_min has not risen: still Phase II.",
    "soon": "The spectrum's shape stands still, but too soon after Phase II began.",
}


class Window(Rule):
    name = "window"

    def why_idle(self, plan: Plan) -> str | None:
        if plan.looks > MIN_CHECKPOINTS:
            return None
        return (
            f"the spectrum needs more than {MIN_CHECKPOINTS} looks and gets {int(plan.looks)}; "
            f"set a lower {plan.looks_setting}"
        )

    def may_keep(self, timeline: Timeline) -> list[float]:
        """A rise of x_min shows only some looks after the plateau from which it is chosen."""
        recent = 2 * STREAK if timeline.phases.has_stood_still else STREAK
        return [checkpoint.time for checkpoint in timeline.checkpoints[-recent:]]

    def decide(self, timeline: Timeline) -> Verdict:
        if lost := lost_weights(timeline):
            return lost
        if unseen := self._cannot_see(timeline):
            return timeline.verdict(Status.INCONCLUSIVE, *unseen)
        phases = timeline.phases
        best = timeline.if_positive(timeline.largest(phases.window, phases.x_min), phases.x_min)
        movement = phases.movements[-1]
        figure = None if movement is None else Measurement("movement", movement, SETTLED)
        moves = f": it moves {figure} as time doubles" if figure else ""
        if phases.saturated and best:
            since = timeline.label(timeline.checkpoints[phases.third or 0].at)
            reason = f"The spectrum's shape has settled since {since}{moves}."
            if phases.saturated == "rise":
                reason = f"The tail stood still, and x_min has risen since {since}."
                figure = Measurement("x_min_rise", phases.rise, X_MIN_RISE)
            verdict = timeline.verdict(Status.STOP, "saturated", f"{reason} {PLATEAU_NOTE}", best)
        else:
            reason = OBSTACLES.get(
                phases.obstacle or "", f"The spectrum's shape has not settled{moves}."
            )
            if phases.saturated:
                reason = "The spectrum's shape has settled, but the indicator is not positive."
            verdict = timeline.verdict(Status.CONTINUE, "not_saturated", reason, best)
        ends = (timeline.checkpoints[phases.window[i]].position for i in (0, -1))
        return replace(verdict, window=(next(ends), next(ends)) if best else None, figure=figure)

    def _cannot_see(self, timeline: Timeline) -> tuple[str, str] | None:
        phases = timeline.phases
        if (count := len(phases.usable)) < MIN_CHECKPOINTS:
            reason = (
                f"The spectrum needs {MIN_CHECKPOINTS} checkpoints with a fit, and has {count}."
            )
            return "too_few_checkpoints", reason
        if phases.second is None:
            return (
                "no_heavy_tail",
                "The spectrum has formed no stable tail, so there is no Phase II.",
            )
        if not phases.reshaped:
            return "not_reshaped", (
                "The spectrum has kept the shape that it had at the first checkpoints, as in a "
                "fine-tune or a frozen layer, so it shows nothing about the training."
            )
        since = math.inf if phases.frozen_since is None else phases.frozen_since
        if len(timeline.checkpoints) - since >= STREAK and phases.obstacle != "tail":
            since_when = timeline.label(timeline.checkpoints[int(since)].at)
            return "frozen", f"The matrix has been frozen, or only rescaled, since {since_when}."
        return None

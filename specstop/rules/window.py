"""Stop when the spectrum has saturated."""

import math
from dataclasses import replace

from specstop.rules.past import Past
from specstop.rules.peak import PLATEAU_NOTE
from specstop.rules.phases import MIN_CHECKPOINTS, SETTLED, STREAK, X_MIN_RISE
from specstop.rules.rule import Plan, Rule, lost_weights
from specstop.rules.verdict import Figure, Status, Verdict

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

    def may_keep(self, past: Past) -> list[float]:
        """A rise of x_min shows only some looks after the plateau from which it is chosen."""
        recent = 2 * STREAK if past.phases.has_stood_still else STREAK
        return [point.place.time for point in past.points[-recent:]]

    def decide(self, past: Past) -> Verdict:
        if lost := lost_weights(past):
            return lost
        if unseen := self._cannot_see(past):
            return past.verdict(Status.INCONCLUSIVE, *unseen)
        phases = past.phases
        best = past.if_positive(past.largest(phases.window, phases.x_min), phases.x_min)
        movement = phases.movements[-1]
        figure = None if movement is None else Figure("movement", movement, SETTLED)
        moves = f": it moves {figure} as time doubles" if figure else ""
        if phases.saturated and best:
            since = past.label(past.points[phases.third or 0].place)
            reason = f"The spectrum's shape has settled since {since}{moves}."
            if phases.saturated == "rise":
                reason = f"The tail stood still, and x_min has risen since {since}."
                figure = Figure("x_min_rise", phases.rise, X_MIN_RISE)
            verdict = past.verdict(Status.STOP, "saturated", f"{reason} {PLATEAU_NOTE}", best)
        else:
            reason = OBSTACLES.get(
                phases.obstacle or "", f"The spectrum's shape has not settled{moves}."
            )
            if phases.saturated:
                reason = "The spectrum's shape has settled, but the indicator is not positive."
            verdict = past.verdict(Status.CONTINUE, "not_saturated", reason, best)
        ends = (past.points[phases.window[i]].place.position for i in (0, -1))
        return replace(verdict, window=(next(ends), next(ends)) if best else None, figure=figure)

    def _cannot_see(self, past: Past) -> tuple[str, str] | None:
        phases = past.phases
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
        if len(past.points) - since >= STREAK and phases.obstacle != "tail":
            since_when = past.label(past.points[int(since)].place)
            return "frozen", f"The matrix has been frozen, or only rescaled, since {since_when}."
        return None

"""Turns a rule's decision into a verdict, by finding the checkpoint to keep."""

from specstop.rules.rule import Decision
from specstop.rules.timeline import Timeline
from specstop.rules.verdict import Verdict


def to_verdict(decision: Decision, timeline: Timeline) -> Verdict:
    position = path = None
    if decision.keep is not None:
        wanted = min(decision.keep, max(timeline.now, timeline.curve.now))
        position = timeline.position(wanted)
        if seen := timeline.checkpoints:
            end = min(decision.not_after, (decision.known_at or 1e18) + timeline.offset)
            allowed = [checkpoint for checkpoint in seen if checkpoint.time <= end] or seen[:1]
            nearest = min(allowed, key=lambda checkpoint: abs(checkpoint.time - wanted))
            position, path = nearest.position, nearest.snapshot.path or None
    return Verdict(
        decision.status,
        position,
        path,
        decision.known_at if decision.stops else None,
        decision.code,
        decision.reason,
        decision.window,
        decision.cautions,
        decision.figure,
        advice=decision.advice,
    )

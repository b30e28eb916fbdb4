"""A History fed to the rules moment by moment: the one way in which any verdict is reached."""

import math
from bisect import bisect_right
from collections.abc import Iterable, Iterator

from specstop.history.history import History
from specstop.rules import RULES
from specstop.rules.loss_curve import EPSILON
from specstop.rules.rule import Rule
from specstop.rules.timeline import Timeline
from specstop.rules.verdict import Verdict
from specstop.runs.positions import Position


class Replay:
    """Follows a History as it grows, and starts again if its past changes.

    With a `patience` it is live, and every rule's first stop is final. Without, a rule that
    revises is asked only at the end.
    """

    def __init__(self, history: History, patience: int | None = None) -> None:
        self.history, self._patience = history, patience
        self.rule = RULES[history.settings.rule]
        self._start()

    def _start(self) -> None:
        self.timeline = Timeline(self.history, self._patience or 1)
        self._began = self._identity()
        self._stops: dict[str, Verdict] = {}
        self._rows = 0

    def _identity(self) -> tuple[object, ...]:
        return self.history.revision, self.history.unit, bool(self.history.checkpoints)

    def advance(self) -> Iterator[None]:
        """Pause after each moment that has not been seen yet.

        The moments are the checkpoints, since a job can be ended well only where it has saved.
        The record has moments of its own where there are none, or the next is overdue.
        """
        history = self.history
        coming = history.checkpoints[len(self.timeline.checkpoints) :][:1]
        overtaken = coming and coming[0].time < self.timeline.curve.now - EPSILON
        if self._began != self._identity() or overtaken:
            self._start()
        timeline = self.timeline
        while len(timeline.checkpoints) < len(history.checkpoints):
            checkpoint = history.checkpoints[len(timeline.checkpoints)]
            yield from self._follow_record(checkpoint.time)
            timeline.add(checkpoint)
            self._ask()
            yield
        while len(timeline.lost) < len(history.lost):
            timeline.now = history.lost[len(timeline.lost)]
            timeline.lost.append(timeline.now)
            self._ask()
            yield
        record = history.record
        if self._rows < len(record) and (
            record.finished or self._is_due(record.times(timeline.unit)[-1])
        ):
            yield from self._follow_record(math.inf)
            if record.finished:
                self._ask_between()
                yield

    def _is_due(self, time: float) -> bool:
        checkpoints = self.timeline.checkpoints
        if not checkpoints:
            return not self.history.checkpoints
        return time > checkpoints[-1].time + 2 * self.timeline.pace

    def _follow_record(self, until: float) -> Iterator[None]:
        record, curve = self.history.record, self.timeline.curve
        if self._rows < len(record):
            end = bisect_right(record.times(self.timeline.unit), until + EPSILON, lo=self._rows)
            rows, self._rows = record.rows[self._rows : end], end
            for _ in curve.extend(rows):
                if curve.sign and curve.now < until - EPSILON and self._is_due(curve.now):
                    self._ask_between()
                    yield

    def _ask_between(self) -> None:
        time = self.timeline.curve.now
        self.timeline.now = Position(self.timeline.position(time, up=True), time, None, None)
        self._ask([rule for rule in RULES.values() if rule.works_without_weights])

    def _ask(self, rules: Iterable[Rule] = RULES.values()) -> None:
        for rule in rules:
            if rule.name not in self._stops and (self._patience or not rule.revises):
                verdict = rule.decide(self.timeline)
                if verdict.should_stop:
                    self._stops[rule.name] = verdict

    def catch_up(self) -> "Replay":
        for _ in self.advance():
            pass
        return self

    def verdict(self, rule: str | None = None) -> Verdict:
        name = rule or self.rule.name
        return self._stops.get(name) or RULES[name].decide(self.timeline)

"""Feeds a History to the rules in order of time. Every verdict is reached in this way."""

import math
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import TypeVar

from specstop.rules import rule_class
from specstop.rules.keep import to_verdict
from specstop.rules.loss_curve import EPSILON
from specstop.rules.rule import Decision, Rule
from specstop.rules.timeline import Timeline
from specstop.rules.verdict import Verdict
from specstop.run.ledger import History, Save

R = TypeVar("R", bound=Rule)


class Replay:
    """Follows a History as it grows, and starts again if an earlier part of it changes.

    It runs the rule of the history's settings, those in `also`, and those that they use. With a
    `patience` it is live, and a rule's first stop is final. Without one, a rule that revises its
    stops is asked only at the end.
    """

    def __init__(
        self, history: History, patience: int | None = None, also: Iterable[str] = ()
    ) -> None:
        self.history, self._patience = history, patience
        self._names = (history.settings.rule, *also)
        self._start()

    def _start(self) -> None:
        self.timeline = Timeline(self.history, self._patience or 1)
        self._rules: dict[str, Rule] = {}  # each after those that it uses
        self.rule, *_ = [self._build(name) for name in self._names]
        self._started_on = self._version()
        self._stops: dict[str, Decision] = {}
        self._rows = 0  # of the training record, that have been fed
        self._longest_gap = 0.0  # between two checkpoints

    def _build(self, name: str) -> Rule:
        if name not in self._rules:
            kind = rule_class(name)
            self._rules[name] = kind(self.timeline, *map(self._build, kind.uses))
        return self._rules[name]

    def get(self, kind: type[R]) -> R:
        rule = self._rules[kind.name]
        assert isinstance(rule, kind)
        return rule

    def _version(self) -> tuple[object, ...]:
        history = self.history
        return history.revision, history.unit, history.offset, bool(history.checkpoints)

    def advance(self) -> Iterator[None]:
        """Feed what is new, and pause each time that the rules have been asked.

        They are asked at each checkpoint, since a job can be ended well only where it has saved.
        Where there is none, or the next is overdue, the training loss is enough.
        """
        history = self.history
        coming = history.checkpoints[len(self.timeline.checkpoints) :][:1]
        overtaken = coming and coming[0].time < self.timeline.curve.now - EPSILON
        if self._started_on != self._version() or overtaken:
            self._start()
        timeline = self.timeline
        for checkpoint in history.checkpoints[len(timeline.checkpoints) :]:
            yield from self._feed_losses(until=checkpoint.time)
            before = timeline.checkpoints[-1].time if timeline.checkpoints else 0
            self._longest_gap = max(self._longest_gap, checkpoint.time - before)
            timeline.checkpoints.append(checkpoint)
            timeline.saves.append(Save(checkpoint.time, checkpoint.snapshot.path or None))
            for rule in self._rules.values():
                rule.on_checkpoint(checkpoint)
            self._ask(checkpoint.time)
            yield
        for position in history.not_finite[len(timeline.not_finite) :]:
            timeline.not_finite.append(position)
            self._ask(position.time)
            yield
        record = history.record
        if self._rows < len(record) and (
            record.finished or self._is_overdue(record.times(timeline.unit)[-1])
        ):
            yield from self._feed_losses(until=math.inf)
            timeline.now = max(timeline.now, timeline.curve.now)
            if record.finished:
                self._ask(timeline.now, with_weights=False)
                yield
        metric = history.metric  # an evaluation may follow the last logged loss, or be all there is
        for time in metric.times.tolist() if metric and not history.checkpoints else ():
            if time > timeline.now:
                self._ask(time, with_weights=False)
                yield

    def _is_overdue(self, time: float) -> bool:
        if not (seen := self.timeline.checkpoints):
            return not self.history.checkpoints
        return time > seen[-1].time + 2 * self._longest_gap

    def _feed_losses(self, until: float) -> Iterator[None]:
        record, curve = self.history.record, self.timeline.curve
        if self._rows == len(record):
            return
        end = bisect_right(record.times(self.timeline.unit), until + EPSILON, lo=self._rows)
        self._rows = end
        for _ in curve.extend(record.rows[:end]):
            for rule in self._rules.values():
                rule.on_loss()
            if curve.now < until - EPSILON and self._is_overdue(curve.now):
                self.timeline.now = curve.now
                if any(r.urgent and r.name not in self._stops for r in self._rules.values()):
                    self._ask(curve.now, with_weights=False)
                    yield

    def _ask(self, now: float, with_weights: bool = True) -> None:
        self.timeline.now = now
        for name, rule in self._rules.items():
            due = with_weights or rule.works_without_weights
            if due and name not in self._stops and (self._patience or not rule.revises):
                decision = self.decision(name)
                if decision.stops:
                    self._stops[name] = decision

    def catch_up(self) -> "Replay":
        for _ in self.advance():
            pass
        return self

    def decision(self, name: str) -> Decision:
        decision = self._stops.get(name) or self._rules[name].decide()
        if decision.stops and decision.known_at is None:
            return replace(decision, known_at=self.timeline.position(self.timeline.now, up=True))
        return decision

    def verdict(self, name: str | None = None) -> Verdict:
        name = name or self.rule.name
        return to_verdict(self.decision(name), name, self.timeline, self.history)

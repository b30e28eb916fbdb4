"""What the two trainer callbacks share. Imports neither framework."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any, Unpack

from specstop.analysis.options import Options
from specstop.history.record import TrainingRecord
from specstop.keywords import MonitorOptions, public
from specstop.live.kept_copies import KeptCopies
from specstop.live.monitor import Monitor
from specstop.live.tracker import warn
from specstop.rules import rule_class
from specstop.rules.rule import Plan
from specstop.rules.verdict import Verdict
from specstop.settings import check_count

News = dict[str, Any]  # plain values, which any framework can send to its other processes


class Observer:
    """A Monitor that is made when training starts, and whose state may arrive before that."""

    @public
    def __init__(
        self,
        matrix: str | None = None,
        *,
        stop: bool = True,
        every_n_steps: int | None = None,
        **options: Unpack[MonitorOptions],
    ) -> None:
        """`stop=False` only observes. The other options are those of `Monitor`."""
        if every_n_steps is not None:
            check_count("every_n_steps", every_n_steps)
        self._rule = rule_class(Options.of(options).settings.rule)
        self._matrix, self._stop, self._every_n_steps = matrix, stop, every_n_steps
        self._options: dict[str, Any] = dict(options)
        self._saved: dict[str, Any] | None = None
        self._copies = KeptCopies()
        self._rotates = self._failed = False
        self._final: Verdict | None = None  # a stop that was acted on
        self.monitor: Monitor | None = None
        self.verdict: Verdict | None = None

    @contextmanager
    def _harmless(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._failed:
                warn(f"the training goes on, but its verdict may be late or missing: {error}")
            self._failed = True

    def _start(self, model: Any, unit: str, plan: Plan, from_zero: bool = False) -> None:
        """A mistake in the options raises here, before a fresh job's first step."""
        saved, self._saved = self._saved or {}, None
        self._copies, self._final, self.monitor, self.verdict = KeptCopies(), None, None, None
        with self._harmless() if saved else nullcontext():
            self.monitor = Monitor(model, self._matrix, unit=unit, **self._options)
            self.monitor.tracker.from_zero = from_zero
            if not saved:
                self.monitor.tracker.rewind(0)
        with self._harmless():
            if self.monitor and saved:
                self._copies.saves = dict(saved.get("saves", {}))
                self._final = Verdict.from_plain(saved["stop"]) if saved.get("stop") else None
                self.monitor.load_state_dict(saved)
            self.verdict = self._current()
            if self.monitor and (advice := self.monitor.tracker.replay.rule.why_idle(plan)):
                warn(f"with these settings, no rule can ever decide: {advice}.")

    def _state(self, record: bool) -> dict[str, Any]:
        if self._saved or not self.monitor:
            return self._saved or {}
        stop = self._final.as_plain() if self._final else None
        return self.monitor.tracker.state(record) | {
            "saves": dict(self._copies.saves),
            "stop": stop,
        }

    def _look(
        self, position: int, record: Callable[[], TrainingRecord], decides: bool
    ) -> News | None:
        """Every rank reads, since that may be a collective gather. One solves and decides."""
        with self._harmless():
            if not self.monitor:
                return None
            tracker = self.monitor.tracker
            weights = tracker.weights()
            if decides:
                known = tracker.history.record
                with self._harmless():
                    known = record()
                verdict = tracker.observe(position, weights, known)
                return {"verdict": verdict.as_plain(), "figures": self._figures(position)}
        return None

    def _figures(self, position: int) -> dict[str, float]:
        assert self.monitor
        row, verdict = self.monitor.latest, self.monitor.verdict
        figures = {"stop": float(verdict.should_stop)}
        if row and row.position == position:
            figures["phase"] = float(len(row.phase or ""))
            if row.fit:
                figures |= {"alpha": row.fit.alpha, "x_min": row.fit.x_min}
            if row.indicator:
                figures["indicator"] = row.indicator.value
            for figure in (*row.figures, *filter(None, [verdict.figure])):
                figures.setdefault(figure.name, figure.value)
                figures.setdefault(f"{figure.name}_limit", figure.limit)
        return {f"specstop/{name}": value for name, value in figures.items()}

    def _hear(self, news: News | None) -> bool:
        """Take rank 0's verdict, and say whether the job must end now."""
        if news:
            self.verdict = Verdict.from_plain(news["verdict"])
        ends = bool(news and self._stop and self.verdict and self.verdict.should_stop)
        self._final = self.verdict if ends else self._final
        return ends

    def _current(self) -> Verdict | None:
        """The verdict, naming a checkpoint that exists."""
        verdict = self.monitor.verdict if self.monitor else None
        verdict = self._final if self._stop and self._final else verdict
        if not verdict or verdict.position is None or not self.monitor:
            return verdict
        timeline, found = self.monitor.tracker.replay.timeline, self._copies.existing()
        if not found:
            return verdict
        wanted = verdict.position - timeline.position(0)
        path = min(reversed(found), key=lambda path: abs(found[path] - wanted))
        if abs(found[path] - wanted) > 1e-6:
            note = f"{timeline.unit.title()} {verdict.position} is not on disk."
            verdict = replace(verdict, cautions=(*verdict.cautions, note))
        return replace(verdict, position=timeline.position(found[path], up=True), path=path)

    def _note_save(self, path: str, time: float) -> None:
        """On the rank that decides, just after the trainer has saved."""
        with self._harmless():
            self._copies.saved(path, time)
            self._protect()

    def _protect(self) -> None:
        if self.monitor and self._rotates:
            times = list(self._copies.existing().values())
            timeline, verdict = self.monitor.tracker.replay.timeline, self.monitor.verdict
            wanted = (
                []
                if verdict.should_stop
                else [*self.monitor.tracker.replay.rule.may_keep(), timeline.now]
            )
            if verdict.position is not None:
                wanted.append(verdict.position - timeline.position(0))
            self._copies.protect(
                {min(times[::-1], key=lambda t: abs(t - at)) for at in wanted if times}
            )
        self.verdict = self._current()

    def _finish(self) -> News | None:
        """On the rank that decides, when the training has ended."""
        with self._harmless():
            self.verdict = verdict = self._current()
            if verdict is None or self.monitor is None:
                return None
            self._copies.release(verdict.path)
            if verdict.should_stop:
                keep = verdict.path or f"{self.monitor.tracker.unit} {verdict.position} (not saved)"
                logging.getLogger("specstop").warning(
                    "specstop: stop; keep %s. %s", keep, verdict.reason
                )
            return {"verdict": verdict.as_plain()}
        return None


def unit_of(state: Mapping[str, Any] | None) -> str | None:
    """That of a stored history, which a resumed job keeps to."""
    lines = (state or {}).get("readings")
    return ("step" if lines[0].get("epoch") is None else "epoch") if lines else None

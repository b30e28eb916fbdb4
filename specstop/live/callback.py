"""What the two trainer callbacks share. Imports neither framework."""

import logging
from typing import Any, NamedTuple

from specstop.analysis.options import split
from specstop.analysis.results import Verdict
from specstop.live.monitor import Monitor
from specstop.settings import check_count


class News(NamedTuple):
    """What rank 0 tells the other processes after an update."""

    figures: dict[str, float]
    verdict: Verdict


class Observer:
    """A Monitor that is made when training starts, and whose state may arrive before that."""

    def __init__(
        self,
        matrix: str | None = None,
        *,
        stop: bool = True,
        every_n_steps: int | None = None,
        **options: Any,
    ) -> None:
        """`stop=False` only observes. The other options are those of `Monitor`."""
        if every_n_steps is not None:
            check_count("every_n_steps", every_n_steps)
        split({name: value for name, value in options.items() if name != "patience"})
        self._matrix, self._stop, self._every_n_steps = matrix, stop, every_n_steps
        self._options = options
        self._saved: dict[str, Any] | None = None
        self.monitor: Monitor | None = None
        self.verdict: Verdict | None = None

    def _start(self, model: Any, unit: str, from_zero: bool = False) -> None:
        self.monitor = Monitor(model, self._matrix, unit=unit, **self._options)
        self.monitor._from_zero = from_zero
        if self._saved:
            self.monitor.load_state_dict(self._saved)
        self._saved, self.verdict = None, self.monitor.verdict

    def _history(self) -> dict[str, Any]:
        return self._saved or (self.monitor.state_dict() if self.monitor else {})

    def _look(self, position: int, decides: bool) -> News | None:
        """Every rank reads, since that may be a collective gather. One solves and decides."""
        assert self.monitor
        weights = self.monitor._weights()
        if not decides:
            return None
        stopped_before = self.monitor.verdict.should_stop
        verdict = self.monitor._observe(position, weights)
        if verdict.should_stop and not stopped_before:
            logging.getLogger("specstop").warning(
                "specstop: stop; keep %s %s. %s",
                self.monitor._unit,
                verdict.position,
                verdict.reason,
            )
        row, figures = self.monitor.latest, {}
        if row and row.position == position:
            figures = {"phase": float(len(row.phase or "")), "stop": float(verdict.should_stop)}
            if row.fit:
                figures |= {"alpha": row.fit.alpha, "x_min": row.fit.x_min}
            if row.indicator:
                figures["indicator"] = row.indicator.value
        return News({f"specstop/{name}": value for name, value in figures.items()}, verdict)

    def _must_stop(self, news: News) -> bool:
        self.verdict = news.verdict
        return self._stop and news.verdict.should_stop

"""watch: follow a folder that a job is writing."""

import math
import time
from collections.abc import Callable, Iterator
from itertools import takewhile
from typing import Unpack

from specstop.analysis.options import Options, split
from specstop.analysis.request import Request
from specstop.analysis.results import ScanResult
from specstop.analysis.scan import scan_result
from specstop.analysis.source import Source
from specstop.analysis.subject import Fits, subject
from specstop.checkpoints.discovery import NoCheckpointsError
from specstop.checkpoints.reading import Reading, abandoned
from specstop.checkpoints.selection import is_pattern
from specstop.checkpoints.storage import PathLike
from specstop.dynamics.rules import replay
from specstop.errors import CheckpointError, MatrixError, OptionError, RunError, WatchTimeoutError
from specstop.settings import PATIENCE, Settings, check_count, check_number

SECOND_LOOK_SECONDS = 2.0


def watch(
    run: PathLike,
    matrix: str | None = None,
    *,
    interval: float = 10.0,
    timeout: float | None = None,
    patience: int = PATIENCE,
    on_checkpoint: Callable[[ScanResult], None] | None = None,
    on_notice: Callable[[str], None] | None = None,
    **options: Unpack[Options],
) -> ScanResult:
    """Poll `run` until the verdict is stop, and return the scan up to that checkpoint.

    `on_checkpoint` gets the scan so far after each checkpoint, and `on_notice` each warning once.
    Raises WatchTimeoutError after `timeout` seconds.
    """
    check_number("--interval", interval, below=1e7)
    check_count("--patience", patience)
    if timeout not in (None, 0):
        check_number("--timeout", timeout)
    if is_pattern(matrix):
        raise OptionError("watch follows one matrix.", "give --matrix a name or key without *.")
    settings, read, work = split(options)
    deadline = math.inf if timeout is None else time.monotonic() + timeout
    follower = _Follower(Source(run, Request(matrix), read, work), settings, patience, on_notice)
    trouble = None
    while True:
        try:
            for result in follower.poll():
                if on_checkpoint:
                    on_checkpoint(result)
                if result.verdict.should_stop:
                    return result
            trouble = None
        except (NoCheckpointsError, CheckpointError) as error:
            follower.notify(f"Waiting: {error.message}")
        except (MatrixError, RunError) as error:
            # A save that is under way can look like either, so only one that lasts is an error.
            if trouble == error.message or time.monotonic() >= deadline:
                raise
            trouble = error.message
        if (left := deadline - time.monotonic()) <= 0:
            raise WatchTimeoutError(f"no stop within {timeout:g} seconds.", "watch for longer.")
        time.sleep(min(interval, left, SECOND_LOOK_SECONDS if trouble else math.inf))


class _Follower:
    """Feeds a source's checkpoints to the rule one at a time, as `backtest` replays them."""

    def __init__(
        self,
        source: Source,
        settings: Settings,
        patience: int,
        notify: Callable[[str], None] | None,
    ) -> None:
        self._source, self._notify = source, notify
        self._settings, self._patience = settings, patience
        self._fits = Fits(settings)
        self._fed: list[Reading] = []
        self._said: set[str] = set()
        self._seen: set[tuple[str, str]] = set()
        # For a checkpoint that is unreadable: the readings that existed before it appeared.
        self._older_than: dict[str, list[Reading]] = {}

    def notify(self, notice: str) -> None:
        if self._notify and notice not in self._said:
            self._said.add(notice)
            self._notify(notice)

    def poll(self) -> Iterator[ScanResult]:
        source = self._source
        self._notice_restart(source.logged(), source.refresh())
        readings = source.readings()
        moving = {r for r in readings if (r.path, r.version) not in self._seen}
        self._seen = {(reading.path, reading.version) for reading in readings}
        # What was read of a checkpoint stands while it is being deleted or written again.
        read = {reading.path for reading in readings if reading.error is None}
        readings = [r for r in readings if r.error is None or r.path not in read]
        # Keep the order: what follows a checkpoint that is still being written waits for it.
        has_epochs = bool(self._fed) and self._fed[-1].stamp.epoch is not None
        unfinished = [
            r
            for r in readings
            if r in moving and (r.error or (has_epochs and r.stamp.epoch is None))
        ]
        series = source.assemble(
            [
                reading
                for reading in readings
                if reading not in unfinished
                and not any(late.stamp.is_no_later_than(reading.stamp) for late in unfinished)
            ]
        )
        if not series.placed:
            for reading in series.failed:
                self.notify(f"Waiting: {reading.path} {reading.error and reading.error.message}")
            return
        whole = subject(source, series)
        for skipped in whole.skipped:
            self.notify(f"{skipped.path} {skipped.reason}; it will be tried again.")

        current = [reading for _, reading in whole.placed]
        same = sum(takewhile(bool, map(Reading.same_spectrum, self._fed, current)))
        if not unfinished or same < len(current):
            self._fed = current
        trajectory = self._fits.trajectory(whole.unit, whole.placed)
        for decision in replay(trajectory, self._settings, self._patience, start=same):
            result = scan_result(whole, trajectory, decision, self._settings)
            for warning in result.warnings:
                self.notify(warning)
            yield result

    def _notice_restart(self, before: list[Reading], changed: list[Reading]) -> None:
        """A checkpoint that appears after later ones means that the job went back."""
        standing = set(self._source.readings())
        for reading in changed:
            if reading.error:
                self._older_than.setdefault(reading.path, before)
                continue
            older = [r for r in self._older_than.pop(reading.path, before) if r in standing]
            if stale := abandoned([reading], older):
                standing.difference_update(stale)
                self._source.drop(stale)
                self.notify(f"The job restarted: {reading.path} replaces the later checkpoints.")

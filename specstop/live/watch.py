"""watch: follow a folder that a job is writing."""

import math
import time
from collections.abc import Callable, Iterator
from itertools import takewhile
from typing import Unpack

from specstop.analysis.options import Options, split
from specstop.analysis.results import ScanResult
from specstop.analysis.scan import scan_result
from specstop.analysis.source import Request, Source, abandoned
from specstop.analysis.subject import Fits, subject
from specstop.checkpoints.discovery import NoCheckpointsError
from specstop.checkpoints.reading import Reading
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
        self._source, self._settings, self._patience, self._notify = (
            source,
            settings,
            patience,
            notify,
        )
        self._fits = Fits(settings)
        self._fed: list[Reading] = []
        self._said: set[str] = set()
        self._versions: dict[str, str] = {}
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
        series = source.assemble(readings)
        if not series.placed and not series.failed:
            return
        moving = [r for r in readings if self._versions.get(r.path) != r.version]
        self._versions = {reading.path: reading.version for reading in readings}
        # Keep the order: what follows a checkpoint that is still being written waits for it.
        had_epochs = bool(self._fed) and self._fed[-1].stamp.epoch is not None
        unfinished = [r for r in moving if r.error or (had_epochs and r.stamp.epoch is None)]
        if unfinished:
            ready = [
                r
                for r in readings
                if not any(u.stamp.is_no_later_than(r.stamp) for u in unfinished)
            ]
            series = source.assemble([r for r in ready if r not in unfinished])
            if not series.placed:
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

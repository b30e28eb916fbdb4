"""watch: follow a folder that a job is writing."""

import math
import time
from collections.abc import Callable, Iterator
from typing import Any

from specstop.analysis.spectra import LoggedSpectra
from specstop.commands.results import FitResult, ScanResult
from specstop.commands.run_summary import readable, summarise_run
from specstop.commands.scan import scan_replay, scan_result
from specstop.commands.validation import with_validation
from specstop.errors import (
    CheckpointError,
    MatrixError,
    OptionError,
    RunError,
    RunFinishedError,
    WatchTimeoutError,
)
from specstop.options import Options, PathLike, public
from specstop.read.checkpoints.discovery import NoCheckpointsError
from specstop.read.logs.files import STATE
from specstop.read.reader import Source
from specstop.read.request import Request
from specstop.rules.replay import Replay
from specstop.run.ledger import History
from specstop.run.reading import FittedCheckpoint
from specstop.run.restarts import IDLE_SECONDS, idle_seconds

RETRY_SECONDS = 2.0


@public("watch")
def watch(
    run: PathLike,
    matrix: str | None = None,
    *,
    on_checkpoint: Callable[[ScanResult], object] | None = None,
    on_notice: Callable[[str], object] | None = None,
    **options: Any,
) -> ScanResult:
    """Poll `run` until the verdict is stop, and return the scan up to that checkpoint.

    `on_checkpoint` gets the scan so far after each checkpoint, and `on_notice` each warning once.
    Raises WatchTimeoutError after `timeout` seconds, or RunFinishedError if the job ends first.
    """
    checked = Options.of(options)
    interval, timeout = checked.own.interval, checked.own.timeout
    if not str(run).strip():  # most likely a shell variable that was never set
        raise OptionError("the path of the run is empty.", "give its folder, or . for this one.")
    deadline = math.inf if timeout is None else time.monotonic() + timeout
    source = Source(run, Request.of_one(matrix, "watch").with_record(), checked)
    follower, trouble = _Follower(source, on_notice), None
    while True:
        try:
            for result in follower.poll():
                if result.verdict.should_stop:
                    result = with_validation(result.whole(), source)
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
        time.sleep(min(interval, left, RETRY_SECONDS if trouble else math.inf))


class _Follower:
    """Reports each moment of a source's History once, as `backtest` replays them."""

    def __init__(self, source: Source, notify: Callable[[str], object] | None) -> None:
        self._source, self._notify = source, notify
        self._replay: Replay | None = None
        self._said: set[str] = set()
        self._reported: set[tuple[int | None, bytes]] = set()

    def notify(self, notice: str) -> None:
        if self._notify and notice not in self._said:
            self._said.add(notice)
            self._notify(notice)

    def poll(self) -> Iterator[ScanResult]:
        source = self._source.refresh(growing=True)
        (history,), _ = readable(source)
        head = summarise_run(source, history)
        for skipped in head.skipped:
            self.notify(f"{skipped.path} {skipped.reason}; it will be tried again.")
        idle = (
            0.0
            if self._replay or isinstance(source.spectra, LoggedSpectra)
            else self._idle_seconds(history)
        )
        if not idle:
            if not self._replay or self._replay.history is not history:
                self._replay = scan_replay(history, history.settings.patience)
            yield from self._news(head, self._replay)
        if history.record.finished:
            raise RunFinishedError(
                f"{source.location} has finished its planned steps, so there is no job to end.",
                "`specstop scan` names the checkpoint to keep.",
            )
        if idle:
            raise NoCheckpointsError(
                f"{source.location} was last written at {time.ctime(time.time() - idle)[:16]}, so "
                "it may be an earlier job's. `specstop scan` gives the verdict on what is there."
            )

    def _idle_seconds(self, history: History) -> float:
        if history.checkpoints:
            return idle_seconds(history.checkpoints, time.time())
        quiet = time.time() - self._source.trainer_logs.modified
        return quiet if quiet > IDLE_SECONDS else 0

    def _news(self, head: FitResult, replay: Replay) -> Iterator[ScanResult]:
        history = replay.history
        # The Trainer writes its state only with a save, so there the weights are merely elsewhere.
        unsaved = not (
            history.checkpoints or history.on_disk
        ) and not history.record.source.endswith(STATE)
        for _ in replay.advance():
            result = scan_result(head, replay)
            for warning in result.warnings:
                self.notify(warning)
            if result.verdict.reason_code == "memorising" and unsaved and replay.rule.reads_weights:
                self.notify(f"{result.verdict.reason} Waiting for the job to save a checkpoint.")
            elif self._is_news(replay.timeline.checkpoints) or result.verdict.should_stop:
                yield result

    def _is_news(self, checkpoints: list[FittedCheckpoint]) -> bool:
        key = (
            (checkpoints[-1].position, checkpoints[-1].eigenvalues.tobytes()[-64:])
            if checkpoints
            else None
        )
        news = key is not None and key not in self._reported
        self._reported.update([key] if key else [])
        return news

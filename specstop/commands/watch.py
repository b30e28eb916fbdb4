"""watch: follow a folder that a job is writing."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from specstop.commands.results import FitResult, ScanResult
from specstop.commands.scan import (
    as_judged,
    scan_replay,
    scan_result,
    where_to_look,
    with_validation,
)
from specstop.commands.shared import head_of, open_run
from specstop.errors import (
    CheckpointError,
    MatrixError,
    OptionError,
    RunError,
    RunFinishedError,
    ScoreError,
    WatchTimeoutError,
)
from specstop.measuring.scorers import scorer_for
from specstop.measuring.scores import Score, ScoredRun
from specstop.naming.targets import Target
from specstop.options import Options, PathLike, public
from specstop.read.checkpoints.listing import NoCheckpointsError
from specstop.read.logs.files import STATE
from specstop.read.reader import Reader
from specstop.read.request import Request
from specstop.read.source import LogSource
from specstop.rules.replay import Replay
from specstop.run.reading import Spectrum
from specstop.run.restarts import IDLE_SECONDS, idle_seconds
from specstop.run.run import Run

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
    reader = open_run(run, Request.of_one(matrix, "watch"), checked)
    follower, trouble = _Follower(reader, on_notice), None
    while True:
        try:
            for result in follower.poll():
                if result.verdict.should_stop:
                    result = with_validation(result.whole(), follower.run)
                if on_checkpoint:
                    on_checkpoint(result)
                if result.verdict.should_stop:
                    return result
            trouble = None
        except (NoCheckpointsError, CheckpointError) as error:
            follower.notify(f"Waiting: {error.message}")
        except (MatrixError, RunError, _NotYetError) as error:
            # A save that is under way can look like either, so only one that lasts is an error.
            if trouble == error.message or time.monotonic() >= deadline:
                raise
            trouble = error.message
        if (left := deadline - time.monotonic()) <= 0:
            raise WatchTimeoutError(f"no stop within {timeout:g} seconds.", "watch for longer.")
        time.sleep(min(interval, left, RETRY_SECONDS if trouble else math.inf))


class _NotYetError(ScoreError):
    """A first failure to score a checkpoint."""


class _Follower:
    """Reports each moment of a run once, as `backtest` replays them."""

    def __init__(self, reader: Reader, notify: Callable[[str], object] | None) -> None:
        self._reader, self._notify, self.run = reader, notify, Run()
        self._replays: dict[Target | None, Replay] = {}
        options = reader.options
        scorer = scorer_for(options, str(reader.location)) if options.scoring.given else None
        self._scored = scorer and ScoredRun(scorer, options)
        self._failed = False  # the latest attempt to score
        self._said: set[str] = set()
        self._reported: set[object] = set()

    def notify(self, notice: str) -> None:
        if self._notify and notice not in self._said:
            self._said.add(notice)
            self._notify(notice)

    def poll(self) -> Iterator[ScanResult]:
        reader = self._reader
        run = self.run = reader.poll(growing=True)
        head = head_of(reader, run, target := next(iter(run.spectra), None))
        for skipped in head.skipped:
            self.notify(f"{skipped.path} {skipped.reason}; it will be tried again.")
        idle = (
            0.0 if self._replays or isinstance(reader.source, LogSource) else self._idle_seconds()
        )
        if not idle:
            run = self.run = self._measured(run)
            fresh = scan_replay(reader.options.settings, target, live=True)
            yield from self._news(head, self._replays.setdefault(target, fresh))
        if run.record.finished:
            raise RunFinishedError(
                f"{reader.location} has finished its planned steps, so there is no job to end.",
                "`specstop scan` names the checkpoint to keep.",
            )
        if idle:
            raise NoCheckpointsError(
                f"{reader.location} was last written at {time.ctime(time.time() - idle)[:16]}, so "
                "it may be an earlier job's. `specstop scan` gives the verdict on what is there."
            )

    def _measured(self, run: Run) -> Run:
        """A save may lack some of its files yet, so a failure to score counts the second time."""
        if not self._scored:
            return run
        many = len(run.on_disk) > self._reader.options.scoring.max_scores and not self._replays
        hints = where_to_look(run, self._reader.options) if many else []
        try:
            run, self._failed = self._scored.measure(run, hints, growing=True), False
        except ScoreError as error:
            if self._failed:
                raise
            self._failed = True
            raise _NotYetError(error.message, error.hint) from None
        return run

    def _idle_seconds(self) -> float:
        if self.run.checked:
            return idle_seconds(self.run.checked, time.time())
        quiet = time.time() - self._reader.trainer_logs.modified
        return quiet if quiet > IDLE_SECONDS else 0

    def _news(self, head: FitResult, replay: Replay) -> Iterator[ScanResult]:
        # The Trainer writes its state only with a save, so there the weights are merely elsewhere.
        elsewhere = self.run.record.source.endswith(STATE) or self._reader.location.is_file()
        must_wait = not (self.run.saves or elsewhere) and replay.rule.needs.reads_weights
        for _ in replay.advance(as_judged(self.run, self._reader.options)):
            result = scan_result(head, replay)
            for warning in result.warnings:
                self.notify(warning)
            if must_wait and result.verdict.should_stop and not result.verdict.is_lost:
                self.notify(f"{result.verdict.reason} Waiting for the job to save a checkpoint.")
            elif (
                self._is_news(replay.timeline.spectra, result.scores) or result.verdict.should_stop
            ):
                yield result

    def _is_news(self, spectra: list[Spectrum], scores: Sequence[Score]) -> bool:
        keys: set[object] = {*scores[-1:]}
        keys |= {(each.position, each.eigenvalues.tobytes()[-64:]) for each in spectra[-1:]}
        news = keys - self._reported
        self._reported |= news
        return bool(news)

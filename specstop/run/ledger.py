"""History: one matrix over one run. It follows restarts, deletions and copies."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from itertools import takewhile
from typing import NamedTuple

from specstop.errors import MatrixError
from specstop.options import Settings
from specstop.read.checkpoints.numbering import Position, arrange
from specstop.run import restarts
from specstop.run.metric import Metric
from specstop.run.order import Ordered, in_order
from specstop.run.reading import FAILURE, FittedCheckpoint, Snapshot, SnapshotKey
from specstop.run.record import TrainingRecord
from specstop.spectral.spectrum import Floats
from specstop.spectral.tail import TailFit, fit_tail

Journal = Callable[[list[Snapshot]], None]


class Save(NamedTuple):
    """A checkpoint that could be kept. `location` opens from any directory."""

    time: float
    path: str | None = None
    location: str | None = None


class History:
    """`checkpoints` is the run as it stands. Every change also goes to `journal`, for a log."""

    def __init__(self, settings: Settings, journal: Journal | None = None) -> None:
        self.settings, self._journal = settings, journal
        self.unit = "step"
        self.checkpoints: list[FittedCheckpoint] = []
        self.failed: list[Snapshot] = []
        self.not_finite: list[Position] = []  # later checkpoints, whose weights hold NaN
        self.error: MatrixError | None = None  # why there are no checkpoints
        self.warnings: list[str] = []
        self.doubtful: list[Snapshot] = []  # perhaps an earlier job's
        self.deleted: set[Snapshot] = set()  # their files are gone or were written over
        self.record = TrainingRecord()
        self.metric: Metric | None = None  # given only to the rules that may read it
        self.on_disk: list[Save] | None = None  # in order; None where that is not known
        self.revision = 0  # goes up whenever the past changes
        self._snapshots: dict[SnapshotKey, Snapshot] = {}
        self._fresh: list[tuple[Snapshot, bool]] = []  # and whether its arrival means a restart
        self._fits: dict[Snapshot, TailFit | None] = {}  # that wait for `rebuild`
        self._last_seen: set[tuple[str, str]] | None = None  # paths and versions, at `rebuild`

    @property
    def offset(self) -> int:
        """A time minus its position: 1 where epochs are numbered from 0, and otherwise 0."""
        first = self.checkpoints[:1]
        return int(first[0].time - (first[0].position or 0)) if first else 0

    def snapshots(self, dropped: bool = False) -> list[Snapshot]:
        return [snapshot for snapshot in self._snapshots.values() if snapshot.dropped == dropped]

    def load(self, snapshots: Iterable[Snapshot]) -> None:
        """Add the snapshots of a spectrum log, in its order."""
        for snapshot in snapshots:
            if not snapshot.dropped:  # an earlier failure to read this file no longer counts
                self._snapshots.pop((snapshot.path, FAILURE), None)
            self._snapshots[snapshot.key] = snapshot

    def _write(self, snapshots: list[Snapshot]) -> None:
        self.load(snapshots)
        if self._journal and snapshots:
            self._journal(snapshots)

    def _drop(self, snapshots: Iterable[Snapshot]) -> None:
        self._write([replace(snapshot, dropped=True) for snapshot in dict.fromkeys(snapshots)])

    def append(self, snapshot: Snapshot) -> None:
        """Add a live model's latest. A position that is not past the last means a restart."""
        self.unit, (at,), _ = arrange([snapshot.counters])
        if self.checkpoints and at.position is not None:  # the run may count its epochs from 0
            first = self.checkpoints[0].at
            at = replace(at, time=at.position + first.time - (first.position or 0))
        self.rewind(at.position or 0)
        self._write([snapshot])
        if snapshot.error:
            self.not_finite.append(at)
        else:
            self.revision += bool(self.not_finite)
            self.checkpoints.append(self._fitted(at, snapshot))
            self.not_finite = []

    def rewind(self, position: float) -> None:
        """Forget a live model's snapshots from `position` on."""
        last = self.not_finite[-1:] or [checkpoint.at for checkpoint in self.checkpoints[-1:]]
        if last and (last[0].position or 0) >= position:
            self._drop(s for s in self.snapshots() if getattr(s.counters, self.unit) >= position)
            self.rebuild()

    def set_record(self, record: TrainingRecord) -> None:
        """The training record as it now stands. Rows that come late change the past."""
        shared, times = record.shared_with(self.record), record.times(self.unit)
        late = (
            shared < len(record) and self.checkpoints and times[shared] <= self.checkpoints[-1].time
        )
        self.revision += bool(shared < len(self.record) or late)
        self.record = record

    def set_metric(self, metric: Metric | None) -> None:
        """The validation metric as it now stands. Values that come late change the past."""
        old, seen = self.metric, self.checkpoints[-1].time if self.checkpoints else 0
        before, after = (
            m and m.until(max([seen, *(old.times[-1:] if old else ())])) for m in (old, metric)
        )
        same = (
            before.agrees_with(after)
            if before and after
            else not (before or (after and len(after.times)))
        )
        self.revision += not same
        self.metric = metric

    def known(self, shuffled: bool = False) -> set[tuple[str, str]]:
        """The files that need no reading. A failure may pass, so it is tried again."""
        read = (s for s in self._snapshots.values() if not s.error or s.not_finite)
        return {(s.path, s.version) for s in read if s.shuffled is not None or not shuffled}

    def add(self, snapshot: Snapshot) -> None:
        """Add what was read from a file, in any order. `rebuild` then finds its position."""
        old = self._snapshots.get(snapshot.key)
        old = None if old is None or old.dropped else old
        if old and snapshot.error and old.version == snapshot.version:
            return
        if old and snapshot.same_spectrum(old):
            # A checkpoint that is being deleted may lose its trainer_state.json first.
            if snapshot.counters.epoch is None:
                snapshot = replace(snapshot, counters=old.counters)
        elif snapshot.error is None:
            appeared = (
                self._last_seen is not None and (snapshot.path, FAILURE) not in self._snapshots
            )
            self._fresh.append((snapshot, bool(old) or appeared))
        if snapshot.eigenvalues is not None:  # now, while other checkpoints are being solved
            self._fits[snapshot] = self._fit(snapshot.eigenvalues)
        self._write([snapshot])

    def frozen_since(self) -> FittedCheckpoint | None:
        """The first of the checkpoints at the end that are all alike, if there are enough."""
        checkpoints = self.checkpoints
        alike = list(
            takewhile(
                lambda p: p.snapshot.same_spectrum(checkpoints[-1].snapshot), checkpoints[::-1]
            )
        )
        return alike[-1] if len(alike) >= max(2, min(3, len(checkpoints))) else None

    def rebuild(
        self,
        files: Mapping[str, str] | None = None,
        only: Collection[str] | None = None,
        growing: bool = False,
    ) -> None:
        """Put the snapshots in order. `files` gives the version of each that is on disk.

        With `growing`, a job is still writing, and what it has not finished is held back.
        """
        notes = []
        if files is not None:
            self._drop(s for s in self.snapshots() if s.error and s.path not in files)
            self._follow_restarts(files)
            if left := [s for s in self.snapshots(True) if files.get(s.path) == s.version]:
                notes.append(f"Left out, as an earlier job wrote them: {_span(left)}.")
            if self.doubtful:
                notes.append(
                    f"These may be an earlier job's, by their times: {_span(self.doubtful)}."
                )
        standing = [s for s in self.snapshots() if only is None or s.path in only]
        if growing and files is not None:
            standing = self._whole(standing, files)
        self._last_seen = {(snapshot.path, snapshot.version) for snapshot in self.snapshots()}

        broken = {s.path for s in standing if s.error and s.numbered}
        good = [s for s in standing if s.error is None and s.path not in broken]
        # Beside a numbered series, a file such as train.bin that fails was never a checkpoint.
        numbered = any(snapshot.numbered for snapshot in good)
        failed = [s for s in standing if s.error and (s.numbered or not numbered)]
        self.failed = sorted(failed, key=lambda snapshot: (snapshot.counters.key, snapshot.path))
        try:
            self.error, (unit, placed, warnings) = None, in_order(good)
        except MatrixError as error:
            self.error, unit, placed, warnings = error, self.unit, [], []
        self.unit, self.warnings = unit if placed else self.unit, notes + warnings
        self._set_checkpoints(placed)
        if files is not None:
            self.deleted = {s for _, s in placed if files.get(s.path) != s.version}

    def _follow_restarts(self, files: Mapping[str, str]) -> None:
        good = [snapshot for snapshot in self.snapshots() if snapshot.error is None]
        gone = {s for s in good if s.path not in files or (not s.numbered and s.counters)}
        newest = max(
            good, key=lambda snapshot: (snapshot.modified, snapshot.counters.key), default=None
        )
        went_back = newest and any(newest.counters.is_before(s.counters) for s in good)
        for new, witnessed in self._fresh if gone or went_back else ():
            later = [
                old
                for old in (good if witnessed and went_back else gone)
                if new.modified > old.modified
                and old.counters
                and not old.counters.is_before(new.counters)
                and (new.numbered or not old.numbered)
                and not self._snapshots[old.key].dropped
            ]
            if later and not any(new.same_spectrum(s) for s in good if s is not new):  # or a copy
                self._drop(later)
        self._fresh = []
        while True:
            here = [s for s in self.snapshots() if s.numbered and files.get(s.path) == s.version]
            run = restarts.placed([s for s in here if s.error is None])
            suspects, certain = restarts.left_by_earlier_job(run)
            if not certain:
                self.doubtful = suspects
                return
            last = max(snapshot.modified for snapshot in suspects)
            first = min(suspects, key=lambda snapshot: snapshot.counters.key).counters
            earlier = (s for s in self.snapshots() if s.modified <= last)
            self._drop(s for s in earlier if not s.counters.is_before(first))

    def _whole(self, standing: list[Snapshot], files: Mapping[str, str]) -> list[Snapshot]:
        """The snapshots up to the first checkpoint that a running job has not finished."""
        read = {snapshot.path for snapshot in standing if snapshot.error is None}
        # What was read of a checkpoint stands while it is being deleted or written again.
        standing = [s for s in standing if s.error is None or s.not_finite or s.path not in read]
        has_epochs = (
            bool(self.checkpoints) and self.checkpoints[-1].snapshot.counters.epoch is not None
        )
        unfinished = [
            s
            for s in standing
            if (s.path, s.version) not in (self._last_seen or ())
            and (not s.not_finite if s.error else has_epochs and s.counters.epoch is None)
        ]
        # Rotation deletes the oldest, so a log that runs past the folder is not this job's doing.
        here = [s.counters for s in standing if s.path in files]
        end = max(here, key=lambda counters: counters.key, default=None)
        return [
            s
            for s in standing
            if s not in self.doubtful
            and (s.path in files or (end is not None and not end.is_before(s.counters)))
            and not any(
                late is s or (late.counters and not s.counters.is_before(late.counters))
                for late in unfinished
            )
        ]

    def _set_checkpoints(self, placed: Ordered) -> None:
        known, before = (
            {checkpoint.snapshot: checkpoint for checkpoint in self.checkpoints},
            self.checkpoints,
        )
        self.checkpoints = []
        for at, snapshot in placed:
            checkpoint = known.get(snapshot) or self._fitted(at, snapshot)
            self.checkpoints.append(
                checkpoint if checkpoint.at == at else replace(checkpoint, at=at)
            )
        not_finite = [snapshot for snapshot in self.failed if snapshot.not_finite]
        if not_finite and placed:
            positions = arrange([s.counters for s in (*(s for _, s in placed), *not_finite)])[1][
                len(placed) :
            ]
            positions = [at for at in positions if at.time > placed[-1][0].time]
        else:
            positions = []
        grown = (
            self.checkpoints[: len(before)] == before
            and positions[: len(self.not_finite)] == self.not_finite
        )
        self.revision += not grown
        self.not_finite = positions

    def _fitted(self, at: Position, snapshot: Snapshot) -> FittedCheckpoint:
        assert snapshot.eigenvalues is not None
        fit = (
            self._fits.pop(snapshot) if snapshot in self._fits else self._fit(snapshot.eigenvalues)
        )
        return FittedCheckpoint(at, snapshot, snapshot.eigenvalues, fit)

    def _fit(self, spectrum: Floats) -> TailFit | None:
        return fit_tail(spectrum, None, self.settings.min_tail, self.settings.p_threshold)


def _span(snapshots: Collection[Snapshot]) -> str:
    first, *rest = (s.path for s in sorted(snapshots, key=lambda snapshot: snapshot.counters.key))
    return f"{first} to {rest[-1]} ({len(snapshots)} checkpoints)" if rest else first

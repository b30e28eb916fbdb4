"""History: one matrix over one run. Restarts, deletions and copies are handled here alone."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from itertools import takewhile

from specstop.errors import MatrixError
from specstop.history import lineage
from specstop.history.order import Placed, in_order
from specstop.history.record import Record
from specstop.history.snapshot import FAILURE, Point, Slot, Snapshot
from specstop.runs.positions import Place, arrange
from specstop.settings import Settings
from specstop.spectral.tail import fit_tail

Journal = Callable[[list[Snapshot]], None]


class History:
    """`points` is the run as it stands. Every change also goes to `journal`, for a log."""

    def __init__(self, settings: Settings, journal: Journal | None = None) -> None:
        self.settings, self._journal = settings, journal
        self.unit = "step"
        self.points: list[Point] = []
        self.failed: list[Snapshot] = []
        self.lost: list[Place] = []  # checkpoints after the last point whose weights are not finite
        self.error: MatrixError | None = None  # why there are no points
        self.warnings: list[str] = []
        self.doubtful: list[Snapshot] = []  # perhaps an earlier job's
        self.deleted: set[Snapshot] = set()  # their files are gone or were written over
        self.record = Record()
        self.revision = 0  # goes up whenever the past changes
        self._slots: dict[Slot, Snapshot] = {}
        self._fresh: list[tuple[Snapshot, bool]] = []  # and whether its arrival means a restart
        self._settled: set[tuple[str, str]] | None = None  # each path and version at the last look

    def snapshots(self, dropped: bool = False) -> list[Snapshot]:
        return [snapshot for snapshot in self._slots.values() if snapshot.dropped == dropped]

    def recall(self, snapshots: Iterable[Snapshot]) -> None:
        """Take what a log holds, in its order."""
        for snapshot in snapshots:
            if not snapshot.dropped:  # whatever failed for this file before is settled
                self._slots.pop((snapshot.path, FAILURE), None)
            self._slots[snapshot.slot] = snapshot

    def _write(self, snapshots: list[Snapshot]) -> None:
        self.recall(snapshots)
        if self._journal and snapshots:
            self._journal(snapshots)

    def _drop(self, snapshots: Iterable[Snapshot]) -> None:
        self._write([replace(snapshot, dropped=True) for snapshot in dict.fromkeys(snapshots)])

    def append(self, snapshot: Snapshot) -> None:
        """Add a live model's latest. A place that is not past the last means a restart."""
        self.unit, (place,), _ = arrange([snapshot.stamp])
        if self.points and place.position is not None:  # the run may count its epochs from 0
            first = self.points[0].place
            place = replace(place, time=place.position + first.time - (first.position or 0))
        self.rewind(place.position or 0)
        self._write([snapshot])
        if snapshot.error:
            self.lost.append(place)
        else:
            self.revision += bool(self.lost)
            self.points.append(self._point(place, snapshot))
            self.lost = []

    def rewind(self, position: float) -> None:
        """Forget a live model's snapshots from `position` on."""
        last = self.lost[-1:] or [point.place for point in self.points[-1:]]
        if last and (last[0].position or 0) >= position:
            self._drop(s for s in self.snapshots() if getattr(s.stamp, self.unit) >= position)
            self.settle()

    def take(self, record: Record) -> None:
        """The training record as it now stands. Rows that come late change the past."""
        shared, times = record.shared_with(self.record), record.times(self.unit)
        late = shared < len(record) and self.points and times[shared] <= self.points[-1].place.time
        self.revision += bool(shared < len(self.record) or late)
        self.record = record

    def known(self, shuffled: bool = False) -> set[tuple[str, str]]:
        """The files that need no reading. A failure may pass, so it is tried again."""
        read = (s for s in self._slots.values() if not s.error or s.not_finite)
        return {(s.path, s.version) for s in read if s.shuffled is not None or not shuffled}

    def add(self, snapshot: Snapshot) -> None:
        """Add what was read from a file, in any order. `settle` then puts it in its place."""
        old = self._slots.get(snapshot.slot)
        old = None if old is None or old.dropped else old
        if old and snapshot.error and old.version == snapshot.version:
            return
        if old and snapshot.same_spectrum(old):
            # A checkpoint that is being deleted may lose its trainer_state.json first.
            if snapshot.stamp.epoch is None:
                snapshot = replace(snapshot, stamp=old.stamp)
        elif snapshot.error is None:
            appeared = self._settled is not None and (snapshot.path, FAILURE) not in self._slots
            self._fresh.append((snapshot, bool(old) or appeared))
        self._write([snapshot])

    def frozen_since(self) -> Point | None:
        """The first of the checkpoints at the end that are all alike, if there are enough."""
        points = self.points
        alike = list(
            takewhile(lambda p: p.snapshot.same_spectrum(points[-1].snapshot), points[::-1])
        )
        return alike[-1] if len(alike) >= max(2, min(3, len(points))) else None

    def settle(
        self,
        files: Mapping[str, str] | None = None,
        only: Collection[str] | None = None,
        growing: bool = False,
    ) -> None:
        """Work out `points`. `files` gives the version of each checkpoint that is on disk.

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
        self._settled = {(snapshot.path, snapshot.version) for snapshot in self.snapshots()}

        broken = {s.path for s in standing if s.error and s.numbered}
        good = [s for s in standing if s.error is None and s.path not in broken]
        # Beside a numbered series, a file such as train.bin that fails was never a checkpoint.
        numbered = any(snapshot.numbered for snapshot in good)
        failed = [s for s in standing if s.error and (s.numbered or not numbered)]
        self.failed = sorted(failed, key=lambda snapshot: (snapshot.stamp.key, snapshot.path))
        try:
            self.error, (unit, placed, warnings) = None, in_order(good)
        except MatrixError as error:
            self.error, unit, placed, warnings = error, self.unit, [], []
        self.unit, self.warnings = unit if placed else self.unit, notes + warnings
        self._place(placed)
        if files is not None:
            self.deleted = {s for _, s in placed if files.get(s.path) != s.version}

    def _follow_restarts(self, files: Mapping[str, str]) -> None:
        good = [snapshot for snapshot in self.snapshots() if snapshot.error is None]
        gone = {s for s in good if s.path not in files or (not s.numbered and s.stamp)}
        newest = max(
            good, key=lambda snapshot: (snapshot.modified, snapshot.stamp.key), default=None
        )
        went_back = newest and any(newest.stamp.is_before(s.stamp) for s in good)
        for new, witnessed in self._fresh if gone or went_back else ():
            later = [
                old
                for old in (good if witnessed and went_back else gone)
                if new.modified > old.modified
                and old.stamp
                and not old.stamp.is_before(new.stamp)
                and (new.numbered or not old.numbered)
                and not self._slots[old.slot].dropped
            ]
            if later and not any(new.same_spectrum(s) for s in good if s is not new):  # or a copy
                self._drop(later)
        self._fresh = []
        while True:
            here = [s for s in self.snapshots() if s.numbered and files.get(s.path) == s.version]
            run = lineage.placed([s for s in here if s.error is None])
            suspects, certain = lineage.left_by_earlier_job(run)
            if not certain:
                self.doubtful = suspects
                return
            last = max(snapshot.modified for snapshot in suspects)
            first = min(suspects, key=lambda snapshot: snapshot.stamp.key).stamp
            earlier = (s for s in self.snapshots() if s.modified <= last)
            self._drop(s for s in earlier if not s.stamp.is_before(first))

    def _whole(self, standing: list[Snapshot], files: Mapping[str, str]) -> list[Snapshot]:
        """What the job that is writing has surely saved, and all before it."""
        read = {snapshot.path for snapshot in standing if snapshot.error is None}
        # What was read of a checkpoint stands while it is being deleted or written again.
        standing = [s for s in standing if s.error is None or s.not_finite or s.path not in read]
        has_epochs = bool(self.points) and self.points[-1].snapshot.stamp.epoch is not None
        unfinished = [
            s
            for s in standing
            if (s.path, s.version) not in (self._settled or ())
            and (not s.not_finite if s.error else has_epochs and s.stamp.epoch is None)
        ]
        # Rotation deletes the oldest, so a log that runs past the folder is not this job's doing.
        here = [s.stamp for s in standing if s.path in files]
        end = max(here, key=lambda stamp: stamp.key, default=None)
        return [
            s
            for s in standing
            if s not in self.doubtful
            and (s.path in files or (end is not None and not end.is_before(s.stamp)))
            and not any(
                late is s or (late.stamp and not s.stamp.is_before(late.stamp))
                for late in unfinished
            )
        ]

    def _place(self, placed: Placed) -> None:
        known, before = {point.snapshot: point for point in self.points}, self.points
        self.points = []
        for place, snapshot in placed:
            point = known.get(snapshot) or self._point(place, snapshot)
            self.points.append(point if point.place == place else replace(point, place=place))
        lost = [snapshot for snapshot in self.failed if snapshot.not_finite]
        if lost and placed:
            places = arrange([s.stamp for s in (*(s for _, s in placed), *lost)])[1][len(placed) :]
            places = [place for place in places if place.time > placed[-1][0].time]
        else:
            places = []
        grown = self.points[: len(before)] == before and places[: len(self.lost)] == self.lost
        self.revision += not grown
        self.lost = places

    def _point(self, place: Place, snapshot: Snapshot) -> Point:
        spectrum, settings = snapshot.eigenvalues, self.settings
        assert spectrum is not None
        fit = fit_tail(spectrum, None, settings.min_tail, settings.p_threshold)
        return Point(place, snapshot, spectrum, fit)


def _span(snapshots: Collection[Snapshot]) -> str:
    first, *rest = (s.path for s in sorted(snapshots, key=lambda snapshot: snapshot.stamp.key))
    return f"{first} to {rest[-1]} ({len(snapshots)} checkpoints)" if rest else first

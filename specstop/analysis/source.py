"""The readings of a run: from its checkpoints, from a spectrum log, or from both."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import ExitStack, closing
from dataclasses import replace

from specstop.analysis.options import WorkOptions
from specstop.analysis.request import Request
from specstop.analysis.worker import Job, run_jobs
from specstop.checkpoints.candidates import Candidate
from specstop.checkpoints.discovery import NoCheckpointsError, Run, find_run
from specstop.checkpoints.loading import about, open_model, said_of
from specstop.checkpoints.log import Line, Log, LogWriter, is_log, read_log
from specstop.checkpoints.model import Model
from specstop.checkpoints.options import ReadOptions
from specstop.checkpoints.reading import Reading, Series, abandoned, assemble
from specstop.checkpoints.selection import Target
from specstop.checkpoints.storage import Location, PathLike, locate
from specstop.errors import CheckpointError, LogError, MatrixError, OptionError, SpecstopError

PROBES = 3  # checkpoints that must lack a matrix before the run is said to


class Source:
    """Keeps every reading that it has made or found in a log. `refresh` brings it up to date."""

    def __init__(
        self, path: PathLike, request: Request, read: ReadOptions, work: WorkOptions
    ) -> None:
        self.location, self.request, self._read, self._work = locate(path), request, read, work
        self.targets: list[Target] = []
        self.run: Run | None = None
        self._signature = read.signature()
        self._writer = None
        self._thinned_to: set[str] | None = None
        self.is_log = is_log(self.location)
        if self.is_log and work.log and locate(work.log).identity() != self.location.identity():
            raise OptionError(f"{self.location} is a spectrum log already.", "leave out --log.")
        if work.log and not self.is_log:
            self._writer = LogWriter(work.log)
        self.log = self._writer.log if self._writer else Log()

    def refresh(self) -> list[Reading]:
        """Read what is new or rewritten. Returns the readings that this changed."""
        if self.is_log:
            self.log = read_log(self.location)
            self._choose_from_log()
            return []
        self.run = find_run(self.location, self._read)
        candidates = self.request.worth_reading(self.run.candidates)
        if self.request.every > 1 and candidates[0].numbered:
            self._thinned_to = {candidate.path for candidate in candidates}
        before = dict(self.log.lines)
        with ExitStack() as stack:
            self.targets = self.targets or self._targets_in_log(candidates)
            opened = {} if self.targets else self._probe(candidates, stack)
            jobs = [
                Job(candidate, missing, opened.get(candidate.path))
                for candidate, missing in self._missing(candidates, self.targets)
            ]
            fresh = self._read_all(jobs)
        on_disk = {candidate.path for candidate in self.run.candidates}
        gone = [r for r in self.readings() if r.path not in on_disk]
        self.drop(reading for reading in gone if reading.error)
        changed = [
            reading
            for reading in fresh
            if (old := before.get((self._signature, *reading.slot))) is None
            or old.dropped
            or not old.reading.same_spectrum(reading)
        ]
        overwritten = [r for r in self.readings() if not r.numbered and r.stamp]
        self.drop(abandoned(changed, gone + overwritten))
        return changed

    def logged(self) -> list[Reading]:
        """The standing readings of every matrix."""
        return [line.reading for line in self._lines() if not line.dropped]

    def readings(self) -> list[Reading]:
        wanted = {target.identity for target in self.targets}
        return [reading for reading in self.logged() if reading.target.identity in wanted]

    def grouped(self) -> list[tuple[Target, list[Reading]]]:
        grouped = defaultdict(list)
        for reading in self.readings():
            grouped[reading.target.identity].append(reading)
        return [(target, grouped[target.identity]) for target in self.targets]

    def assemble(self, readings: list[Reading]) -> Series:
        """One matrix's readings in order, thinned as asked."""
        if self._thinned_to is not None:
            return assemble(reading for reading in readings if reading.path in self._thinned_to)
        series = assemble(readings)
        return replace(series, placed=self.request.thin(series.placed))

    def drop(self, readings: Iterable[Reading]) -> None:
        self._record([Line(reading, self._signature, dropped=True) for reading in readings])

    def where(self, path: str) -> Location:
        """A checkpoint's path as the user would type it."""
        root = self.run.root if self.run else Location(".")
        return root if path == "." else root / path

    def _lines(self) -> list[Line]:
        return [line for line in self.log.lines.values() if line.options == self._signature]

    def _record(self, lines: list[Line]) -> None:
        if self._writer:
            self._writer.append(lines)
        for line in lines:
            self.log.add(line)

    @staticmethod
    def _logged_targets(lines: Iterable[Line]) -> list[Target]:
        usable = [line.reading for line in lines if not line.dropped]
        # Those with a shape first: a failed reading records none.
        usable.sort(key=lambda reading: reading.error is not None)
        firsts = {reading.target.identity: reading.target for reading in reversed(usable)}
        return sorted(firsts.values(), key=Target.order)

    def _choose_from_log(self) -> None:
        lines = [line for line in self.log.lines.values() if not line.dropped]
        if not lines:
            raise NoCheckpointsError(
                f"{self.location} is a spectrum log with no checkpoints in it.",
                "fill it with `specstop scan RUN --log FILE`.",
            )
        if not self._signature:  # the reading options of the latest line
            self._signature = lines[-1].options
        elif not self._lines():
            raise LogError(
                f"{self.location} holds nothing that was read with {self._signature}.",
                "leave out those options, or scan the checkpoints themselves.",
            )
        offered = self._logged_targets(self._lines())
        only_one = self.request.is_default and len(offered) == 1
        with about(self.location):
            self.targets = offered if only_one else self.request.among(offered)

    def _targets_in_log(self, candidates: list[Candidate]) -> list[Target]:
        """The one matrix asked for, if the log has it for these very files: then none is opened."""
        versions = {(candidate.path, candidate.version) for candidate in candidates}
        lines = [
            line
            for line in self._lines()
            if (line.default or self.request.matrix)
            and line.reading.error is None
            and (line.reading.path, line.reading.version) in versions
        ]
        if self.request.patterns or not lines:
            return []
        try:
            return self.request.among(self._logged_targets(lines))
        except MatrixError:
            return []

    def _probe(self, candidates: list[Candidate], stack: ExitStack) -> dict[str, Model]:
        """Learn from the first sound checkpoint which matrices are meant."""
        errors: list[SpecstopError] = []
        for candidate in sorted(candidates, key=lambda c: not c.numbered):
            try:
                model = stack.enter_context(open_model(candidate, self._read))
                targets = self.request.among(model.targets)
                if not self.request.patterns:
                    model.describe(targets[0])
            except (CheckpointError, MatrixError) as error:
                errors.append(said_of(self.where(candidate.path), error))
                stack.close()
                if sum(isinstance(error, MatrixError) for error in errors) == PROBES:
                    break
            else:
                self.targets = targets
                return {} if self._work.scheduler else {candidate.path: model}
        raise next((error for error in errors if isinstance(error, MatrixError)), errors[0])

    def _missing(
        self, candidates: list[Candidate], targets: list[Target]
    ) -> list[tuple[Candidate, tuple[Target, ...]]]:
        # A failure may pass, so it is tried again. A dropped file stays dropped until rewritten.
        known = {
            (line.reading.target.identity, line.reading.path, line.reading.version)
            for line in self._lines()
            if line.reading.error is None
        }
        return [
            (c, missing)
            for c in candidates
            if (
                missing := tuple(t for t in targets if (t.identity, c.path, c.version) not in known)
            )
        ]

    def _read_all(self, jobs: list[Job]) -> list[Reading]:
        fresh: list[Reading] = []
        with closing(run_jobs(jobs, self._read, self._work)) as results:
            for readings in results:
                news = [reading for found in readings if (reading := self._as_news(found))]
                default = self.request.is_default
                self._record([Line(reading, self._signature, default) for reading in news])
                fresh += news
        return fresh

    def _as_news(self, reading: Reading) -> Reading | None:
        line = self.log.lines.get((self._signature, *reading.slot))
        if line is None or line.dropped:
            return reading
        old = line.reading
        if reading.error:
            return None if old.version == reading.version else reading
        # A checkpoint that is being deleted may lose its trainer_state.json first.
        lost_epoch = reading.stamp.epoch is None and reading.same_spectrum(old)
        return replace(reading, stamp=old.stamp) if lost_epoch else reading

"""The readings of a run: from its checkpoints, from a spectrum log, or from both."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from typing import TypeVar

from specstop.analysis.options import WorkOptions
from specstop.analysis.worker import GIL_THRESHOLD, Batch, Job, read_batch
from specstop.checkpoints.discovery import Candidate, NoCheckpointsError, Run, find_run
from specstop.checkpoints.loading import about, open_model, said_of
from specstop.checkpoints.log import Line, Log, LogWriter, is_log, read_log
from specstop.checkpoints.model import Model
from specstop.checkpoints.options import ReadOptions
from specstop.checkpoints.positions import arrange
from specstop.checkpoints.reading import Reading, Series, assemble
from specstop.checkpoints.selection import Target, choose, match
from specstop.checkpoints.storage import Location, PathLike, locate
from specstop.errors import CheckpointError, LogError, MatrixError, OptionError, SpecstopError
from specstop.execution.cluster import Cluster
from specstop.execution.executors import Executor, Threads

T = TypeVar("T")

PROBES = 3  # checkpoints that must lack a matrix before the run is said to


@dataclass(frozen=True)
class Request:
    """One matrix (None for the default) or all that match some patterns, and at which positions."""

    matrix: str | None = None
    patterns: tuple[str, ...] = ()
    every: int = 1
    at: int | None = None

    def among(self, offered: Sequence[Target]) -> list[Target]:
        return match(self.patterns, offered) if self.patterns else [choose(self.matrix, offered)]

    def thin(self, checkpoints: list[T]) -> list[T]:
        return checkpoints[:: self.every]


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
        candidates = self._wanted(self.run.candidates)
        before = dict(self.log.lines)
        with ExitStack() as stack:
            self.targets = self.targets or self._targets_in_log(candidates)
            opened = {} if self.targets else self._probe(candidates, stack)
            jobs = [
                Job(candidate, missing, opened.get(candidate.path))
                for candidate, missing in self._missing(candidates, self.targets)
            ]
            fresh = self._execute(jobs)
        on_disk = {candidate.path for candidate in self.run.candidates}
        gone = [r for r in self.readings() if r.path not in on_disk]
        self.drop(reading for reading in gone if reading.error)
        changed = [
            reading
            for reading in fresh
            if (old := before.get((self._signature, *reading.slot))) is None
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
        unasked = not self.request.matrix and not self.request.patterns
        with about(self.location):
            self.targets = offered if unasked and len(offered) == 1 else self.request.among(offered)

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

    def _wanted(self, candidates: list[Candidate]) -> list[Candidate]:
        """Leave unread what --at or --every would discard, where the names suffice to tell."""
        numbered = [candidate for candidate in candidates if candidate.numbered]
        _, places, guessed = arrange([candidate.stamp for candidate in numbered])
        pairs = sorted(zip(places, numbered, strict=True), key=lambda pair: pair[0].time)
        ordered = [candidate for _, candidate in pairs]
        if self.request.every > 1 and ordered:
            self._thinned_to = {candidate.path for candidate in self.request.thin(ordered)}
            return self.request.thin(ordered)
        # A trainer_state.json may show that the run counts epochs, though the names count steps.
        certain = not guessed and not any(candidate.side_files for candidate in numbered)
        at = [candidate for place, candidate in pairs if place.position == self.request.at]
        if self.request.at is not None and certain and at and places[0].epoch is not None:
            return at
        return ordered + [candidate for candidate in candidates if not candidate.numbered]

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

    def _execute(self, jobs: list[Job]) -> list[Reading]:
        if not jobs:
            return []
        work, read = self._work, self._read
        executor: Executor = Threads(work.jobs or (2 if work.device else None))
        if work.scheduler:  # workers have a working folder of their own
            executor = Cluster(work.scheduler)
            jobs = [replace(job, candidate=job.candidate.absolute()) for job in jobs]
            config, base = (p and locate(p).absolute().path for p in (read.config, read.base))
            read = replace(read, config=config, base=base)
        shapes = [target.shape for target in self.targets if len(target.shape) == 2] or [(1, 1)]
        size = GIL_THRESHOLD // max(1, sum(map(min, shapes))) + 1
        batches = [
            Batch(tuple(jobs[i : i + size]), read, work.device) for i in range(0, len(jobs), size)
        ]
        task_bytes = 4 * 8 * max(rows * columns for rows, columns in shapes)
        default = not self.request.matrix and not self.request.patterns
        fresh: list[Reading] = []
        done = 0
        with closing(executor.map(read_batch, batches, task_bytes)) as results:
            for readings in results:
                done += len({reading.path for reading in readings})
                news = [reading for reading in readings if self._is_news(reading)]
                self._record([Line(reading, self._signature, default) for reading in news])
                fresh += news
                if work.progress:
                    work.progress(done, len(jobs))
        return fresh

    def _is_news(self, reading: Reading) -> bool:
        old = self.log.lines.get((self._signature, *reading.slot))
        return not (
            reading.error and old and old.reading.error and old.reading.version == reading.version
        )


def abandoned(fresh: list[Reading], older: list[Reading]) -> list[Reading]:
    """Those of `older` that a restart has replaced: a fresh, newer checkpoint is no later."""
    good = [
        r for r in fresh if r.error is None and r.stamp and not any(map(r.same_spectrum, older))
    ]
    return [
        old
        for old in older
        if old.error is None
        and any(
            new.target.identity == old.target.identity
            and new.modified > old.modified
            and new.stamp.is_no_later_than(old.stamp)
            and (new.numbered or not old.numbered)
            for new in good
        )
    ]

"""The eigenvalues of checkpoints on disk. Those that a spectrum log has are not read again."""

from contextlib import ExitStack, closing, suppress
from dataclasses import replace

import numpy as np

from specstop.analysis.spectra import Spectra
from specstop.errors import CheckpointError, MatrixError, SpecstopError
from specstop.naming.targets import Target, choose
from specstop.options import Options
from specstop.read.checkpoints.discovery import Run, SeveralRunsError, find_run
from specstop.read.checkpoints.saved import SavedCheckpoint
from specstop.read.logs.trainer_logs import TrainerLogs, beside_run, resumed
from specstop.read.request import Request
from specstop.read.spectrum_log import SpectrumLog, targets_of
from specstop.read.storage import FileInfo, Location
from specstop.read.weights.loading import open_model, with_path
from specstop.read.weights.model import Model
from specstop.read.worker import ReadJob, run_jobs
from specstop.run import restarts
from specstop.run.ledger import History
from specstop.run.reading import Snapshot
from specstop.run.record import TrainingRecord

PROBES = 3  # checkpoints that must lack a matrix before the run is said to


class CheckpointSpectra(Spectra):
    def __init__(self, location: Location, request: Request, options: Options) -> None:
        super().__init__(location, request, options)
        self._changing: str | None = None
        if options.work.log:
            self.log = SpectrumLog.to_write(options.work.log)

    def refresh(self, growing: bool) -> None:
        try:
            run = find_run(self.location, self.options.read)
        except SeveralRunsError as error:
            if not (joined := resumed(error.runs, TrainerLogs(self.options.logs))):
                raise
            run = joined
        if growing:
            restarts.check_is_newest(run)
        self.run = run
        candidates = self.request.worth_reading(run.candidates)
        files = {candidate.path: candidate.version for candidate in run.candidates}
        with ExitStack() as stack:
            opened: dict[str, Model] = {}
            if not self.histories:
                targets = self._targets_in_log(files) or self._probe(run, candidates, opened, stack)
                self._check_log(run, files)
                self._load(targets, [s for s in self._logged() if run.covers(s.path)])
            jobs = [
                ReadJob(c, missing, opened.get(c.path), self.request.everything)
                for c, missing in self._missing(candidates)
            ]
            self._read(jobs)
        thinned = self.request.every > 1 and candidates[0].numbered
        for history in self.histories.values():
            history.rebuild(files, {c.path for c in candidates} if thinned else None, growing)
            history.checkpoints = (
                history.checkpoints if thinned else self.request.thin(history.checkpoints)
            )

    def trainer_files(self, history: History, growing: bool) -> list[list[FileInfo]]:
        return beside_run(self.run, history, growing) if self.run else []

    def training_record(self, found: TrainingRecord) -> TrainingRecord:
        if not len(found) and len(self.log.record) and not self.options.logs.metrics:
            return self.log.record
        self.log.keep(found)
        return found

    def changing_matrix(self) -> str | None:
        numbered = [c for c in (self.run.candidates if self.run else ()) if c.numbered]
        numbered.sort(key=lambda candidate: candidate.counters.key)
        if numbered and not self._changing:
            read = self.options.read
            with (
                suppress(SpecstopError),
                open_model(numbered[0], read) as first,
                open_model(numbered[-1], read) as last,
            ):
                for target in (t for t in first.targets if t.name and t.name.endswith("v")):
                    if not np.array_equal(first.read(target), last.read(last.find(target))):
                        self._changing = target.label
                        break
        return self._changing

    def _check_log(self, run: Run, files: dict[str, str]) -> None:
        def read(target: Target) -> list[Snapshot]:
            jobs = [ReadJob(c, (target,)) for c in self.log.most_telling(run.candidates)]
            return [
                s for batch in run_jobs(jobs, self.options.read, self.options.work) for s in batch
            ]

        self.log.check_same_run(run.folder, files, read)

    def _targets_in_log(self, files: dict[str, str]) -> list[Target]:
        """The one matrix asked for, if the log has it for these very files: then none is opened."""
        logged = [
            s
            for s in self._logged()
            if (s.default or self.request.matrix) and s.matrix and files.get(s.path) == s.version
        ]
        try:
            return (
                self.request.among(targets_of(logged))
                if logged and not self.request.patterns
                else []
            )
        except MatrixError:
            return []

    def _probe(
        self,
        run: Run,
        candidates: list[SavedCheckpoint],
        opened: dict[str, Model],
        stack: ExitStack,
    ) -> list[Target]:
        """Learn from the first sound checkpoint which matrices are meant, and keep it open."""
        errors: list[SpecstopError] = []
        for candidate in sorted(candidates, key=lambda c: not c.numbered):
            try:
                model = stack.enter_context(open_model(candidate, self.options.read))
                targets = self._choose(model.targets)
                with suppress(MatrixError, CheckpointError):
                    self.default = choose(None, model.targets)
                if not self.request.patterns:
                    model.describe(targets[0])
            except (CheckpointError, MatrixError) as error:
                errors.append(with_path(run.locate(candidate.path), error))
                stack.close()
                if sum(isinstance(error, MatrixError) for error in errors) == PROBES:
                    break
            else:
                if not self.options.work.scheduler:
                    opened[candidate.path] = model
                return targets
        raise next((error for error in errors if isinstance(error, MatrixError)), errors[0])

    def _missing(
        self, candidates: list[SavedCheckpoint]
    ) -> list[tuple[SavedCheckpoint, tuple[Target, ...]]]:
        known = {
            target: history.known(self.request.everything)
            for target, history in self.histories.items()
        }
        return [
            (c, missing)
            for c in candidates
            if (missing := tuple(t for t in known if (c.path, c.version) not in known[t]))
        ]

    def _read(self, jobs: list[ReadJob]) -> None:
        default = self.request.is_default
        with closing(run_jobs(jobs, self.options.read, self.options.work)) as results:
            for snapshot in (snapshot for batch in results for snapshot in batch):
                marked = replace(snapshot, options=self._read_options, default=default)
                self.histories[snapshot.target].add(marked)

"""Keeps a History for each matrix that was asked for up to date with a folder or a log."""

from collections import defaultdict
from contextlib import ExitStack, closing, suppress
from dataclasses import replace

import numpy as np

from specstop.analysis.options import Options
from specstop.analysis.request import Request
from specstop.analysis.trainer_logs import (
    TrainerLogs,
    beside_log,
    beside_run,
    resumed,
    without_weights,
)
from specstop.analysis.worker import ReadJob, run_jobs
from specstop.errors import CheckpointError, LogError, MatrixError, OptionError, SpecstopError
from specstop.history.history import History
from specstop.history.snapshot import Snapshot
from specstop.history.spectrum_log import SpectrumLog, is_log, targets_of
from specstop.keywords import PathLike
from specstop.records.files import is_trainers_log
from specstop.rules import rule_class
from specstop.runs.discovery import NoCheckpointsError, Run, SeveralRunsError, find_run
from specstop.runs.saved import SavedCheckpoint
from specstop.runs.storage import Location, locate
from specstop.weights.loading import about, open_model, with_subject
from specstop.weights.model import Model
from specstop.weights.selection import Target, choose

PROBES = 3  # checkpoints that must lack a matrix before the run is said to


class Source:
    """With `request.record`, the histories get the training record, and may have nothing else."""

    def __init__(self, path: PathLike, request: Request, options: Options) -> None:
        self.location, self.request, self.options = locate(path), request, options
        self.histories: dict[Target, History] = {}
        self.run: Run | None = None
        self.trainer_logs = TrainerLogs(options.record)
        self.notes: list[str] = []
        self.default: Target | None = None
        self._changing: str | None = None
        self.bare: History | None = None  # the run, while it has no weights
        self._signature = options.read.signature()
        self.is_log, own = is_log(self.location), options.work.log
        if self.is_log and own and locate(own).identity() != self.location.identity():
            raise OptionError(f"{self.location} is a spectrum log already.", "leave out --log.")
        self.log = SpectrumLog.to_write(own) if own and not self.is_log else SpectrumLog()

    def refresh(self, growing: bool = False) -> "Source":
        """Read what is new or rewritten. With `growing`, a job may be writing."""
        self.notes = []
        try:
            if self.is_log:
                self._from_log()
            else:
                self._from_files(growing)
        except (NoCheckpointsError, CheckpointError, MatrixError) as error:
            self._do_without_weights(error, growing)
        else:
            self.bare = None
            if self.request.record and self.histories:
                self._add_record(growing)
        return self

    def _do_without_weights(self, error: SpecstopError, growing: bool) -> None:
        """Go by the training record alone where that is what was asked for, or raise the error."""
        rule, request = rule_class(self.options.settings.rule), self.request
        absent = type(error) is NoCheckpointsError and not self.options.read.glob
        if self.histories or not (request.record and rule.works_without_weights):
            raise error
        if request.is_default if absent else not rule.reads_weights:
            if self._from_record(growing):
                self.notes += [] if absent else [f"The weights are left out: {error.message}"]
                return
        elif (
            isinstance(error, MatrixError) and request.is_default and without_weights(self.location)
        ):
            hint = f"{error.hint} Or pass --rule loss, which needs no matrix."
            raise MatrixError(error.message, hint) from None
        raise error

    def _add_record(self, growing: bool) -> None:
        history = max(self.histories.values(), key=lambda history: len(history.checkpoints))
        if self.run:
            self.trainer_logs.set_files(beside_run(self.run, history, growing), growing)
        else:
            self.trainer_logs.set_files(beside_log(self.location), growing)
        record, _, self.notes = self.trainer_logs.record(history)
        if (
            len(self.log.record)
            and not self.options.record.files
            and (self.is_log or not len(record))
        ):
            record = self.log.record
        if not self.is_log:
            self.log.keep(record)
        for history in self.histories.values():
            history.set_record(record)

    def _from_record(self, growing: bool) -> bool:
        self.trainer_logs.set_files(without_weights(self.location), growing)
        history = self.bare or History(self.options.settings)
        record, history.unit, self.notes = self.trainer_logs.record(history)
        if not len(record) and record.source and not growing:
            raise NoCheckpointsError(
                f"{self.location} holds no checkpoints, and {record.source} has no training loss.",
                "give the folder of the checkpoints, or name the column with --loss-column.",
            )
        history.set_record(record)
        self.bare = history if len(record) else None
        return bool(self.bare)

    def where(self, path: str) -> Location:
        """A checkpoint's path as the user would type it."""
        root = self.run.root if self.run else Location(".")
        return root if path == "." else root / path

    def one_that_changes(self) -> str | None:
        """A V that differs between the first checkpoint and the last."""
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

    def _logged(self) -> list[Snapshot]:
        return [snapshot for snapshot in self.log.snapshots if snapshot.options == self._signature]

    def _follow(self, targets: list[Target], logged: list[Snapshot]) -> None:
        grouped = defaultdict(list)
        for snapshot in logged:
            grouped[snapshot.target.identity].append(snapshot)
        for target in targets:
            history = History(self.options.settings, None if self.is_log else self.log.append)
            self.histories.setdefault(target, history).load(grouped[target.identity])

    def _from_log(self) -> None:
        seen, self.log = len(self._logged()), SpectrumLog.read(self.location)
        if not self.log.snapshots:
            raise NoCheckpointsError(
                f"{self.location} is a spectrum log with no checkpoints in it.",
                "fill it with `specstop scan RUN --log FILE`.",
            )
        if not self.options.read.signature() and not seen:  # those of the latest line
            self._signature = self.log.snapshots[-1].options
        if not (offered := targets_of(self._logged())):
            raise LogError(
                f"{self.location} holds nothing that was read with {self._signature}.",
                "leave out those options, or scan the checkpoints themselves.",
            )
        with about(self.location):
            alone = self.request.is_default and len(offered) == 1
            marked = [s.target for s in self._logged() if s.default and s.matrix]
            if self.request.is_default and (alone or marked):
                offered = marked[-1:] or offered
            elif not self.histories:
                with suppress(MatrixError, CheckpointError):
                    self.default = choose(None, offered)
                offered = self.request.among(offered)
            targets = list(self.histories) or offered
        self._follow(targets, self._logged()[seen:])
        for history in self.histories.values():
            history.rebuild()
            history.checkpoints = self.request.thin(history.checkpoints)

    def _from_files(self, growing: bool) -> None:
        if self.request.record and is_trainers_log(self.location):
            raise NoCheckpointsError(
                f"{self.location} is a trainer's log, and holds no weights.",
                "give the folder of the checkpoints.",
            )
        try:
            run = find_run(self.location, self.options.read, growing)
        except SeveralRunsError as error:
            if not (joined := resumed(error.runs, self.trainer_logs)):
                raise
            run = joined
        self.run = run
        candidates = self.request.worth_reading(run.candidates)
        files = {candidate.path: candidate.version for candidate in run.candidates}
        with ExitStack() as stack:
            opened: dict[str, Model] = {}
            if not self.histories:
                targets = self._targets_in_log(files) or self._probe(candidates, opened, stack)
                self._claim_log(run, files)
                self._follow(targets, [s for s in self._logged() if run.covers(s.path)])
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

    def _claim_log(self, run: Run, files: dict[str, str]) -> None:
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
        self, candidates: list[SavedCheckpoint], opened: dict[str, Model], stack: ExitStack
    ) -> list[Target]:
        """Learn from the first sound checkpoint which matrices are meant, and keep it open."""
        errors: list[SpecstopError] = []
        for candidate in sorted(candidates, key=lambda c: not c.numbered):
            try:
                model = stack.enter_context(open_model(candidate, self.options.read))
                targets = self.request.among(model.targets)
                with suppress(MatrixError, CheckpointError):
                    self.default = choose(None, model.targets)
                if not self.request.patterns:
                    model.describe(targets[0])
            except (CheckpointError, MatrixError) as error:
                errors.append(with_subject(self.where(candidate.path), error))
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
                marked = replace(snapshot, options=self._signature, default=default)
                self.histories[snapshot.target].add(marked)

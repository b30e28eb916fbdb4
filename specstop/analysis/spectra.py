"""Where a run's eigenvalues come from: the interface, and the kinds that open no checkpoint."""

from abc import ABC, abstractmethod
from collections import defaultdict
from contextlib import suppress

from specstop.errors import CheckpointError, LogError, MatrixError, OptionError
from specstop.hints import flag, say
from specstop.naming.targets import Target, choose
from specstop.options import Options
from specstop.read.checkpoints.discovery import NoCheckpointsError, Run
from specstop.read.logs.trainer_logs import beside_log
from specstop.read.request import Request
from specstop.read.spectrum_log import SpectrumLog, targets_of
from specstop.read.storage import FileInfo, Location, locate
from specstop.read.weights.loading import about
from specstop.run.ledger import History
from specstop.run.reading import Snapshot
from specstop.run.record import TrainingRecord


class Spectra(ABC):
    """Keeps a History for each matrix that was asked for."""

    def __init__(self, location: Location, request: Request, options: Options) -> None:
        self.location, self.request, self.options = location, request, options
        self.histories: dict[Target, History] = {}
        self.default: Target | None = None  # the model's default matrix
        self.run: Run | None = None  # the checkpoints on disk, if there are any
        self.log = SpectrumLog()
        self.notes: list[str] = []
        self._read_options = options.read.signature()

    @abstractmethod
    def refresh(self, growing: bool) -> None:
        """Read what is new or rewritten. With `growing`, a job may still be writing."""

    def trainer_files(self, history: History, growing: bool) -> list[list[FileInfo]]:
        """The trainer's logs that go with these spectra, each as a list of its parts."""
        return []

    def training_record(self, found: TrainingRecord) -> TrainingRecord:
        """The record to use, given the one in the trainer's logs."""
        return found

    def changing_matrix(self) -> str | None:
        """The name of a V that differs between the first checkpoint and the last."""
        return None

    def _choose(self, offered: list[Target]) -> list[Target]:
        """The matrices that were asked for. If that is all, the other tensors are counted."""
        if self.request.everything:
            vectors = sum(len(target.shape) < 2 for target in offered)
            others = [target.key for target in offered if len(target.shape) > 2]
            counts = [f"{vectors} vectors, such as biases"] * bool(vectors)
            counts += [f"{len(others)} of more dimensions, such as {key}" for key in others[:1]]
            self.notes = [f"Left out, as no matrices: {'; '.join(counts)}."] * bool(counts)
        return self.request.among(offered)

    def _logged(self) -> list[Snapshot]:
        return [s for s in self.log.snapshots if s.options == self._read_options]

    def _load(self, targets: list[Target], logged: list[Snapshot]) -> None:
        grouped = defaultdict(list)
        for snapshot in logged:
            grouped[snapshot.target.identity].append(snapshot)
        for target in targets:
            history = History(self.options.settings, self.log.append)
            self.histories.setdefault(target, history).load(grouped[target.identity])


class NoSpectra(Spectra):
    """A trainer's log that was given as the run."""

    def refresh(self, growing: bool) -> None:
        raise NoCheckpointsError(
            f"{self.location} is a trainer's log, and holds no weights.",
            "give the folder of the checkpoints.",
        )


class LoggedSpectra(Spectra):
    """A spectrum log that was given as the run. It is never written to."""

    def __init__(self, location: Location, request: Request, options: Options) -> None:
        super().__init__(location, request, options)
        if (own := options.work.log) and locate(own).identity() != location.identity():
            raise OptionError(
                f"{location} is a spectrum log already.", say("leave out {}.", flag("log"))
            )

    def refresh(self, growing: bool) -> None:
        seen, self.log = len(self._logged()), SpectrumLog.read(self.location)
        if not self.log.snapshots:
            raise NoCheckpointsError(
                f"{self.location} is a spectrum log with no checkpoints in it.",
                "fill it with `specstop scan RUN --log FILE`.",
            )
        if not self.options.read.signature() and not seen:  # take those of the latest line
            self._read_options = self.log.snapshots[-1].options
        if not (offered := targets_of(self._logged())):
            raise LogError(
                f"{self.location} holds nothing that was read with {self._read_options}.",
                "leave out those options, or scan the checkpoints themselves.",
            )
        self._load(list(self.histories) or self._wanted(offered), self._logged()[seen:])
        for history in self.histories.values():
            history.rebuild()
            history.checkpoints = self.request.thin(history.checkpoints)

    def _wanted(self, offered: list[Target]) -> list[Target]:
        marked = [s.target for s in self._logged() if s.default and s.matrix]
        if self.request.is_default and (len(offered) == 1 or marked):
            return marked[-1:] or offered
        with suppress(MatrixError, CheckpointError):
            self.default = choose(None, offered)
        with about(self.location):
            return self.request.among(offered)

    def trainer_files(self, history: History, growing: bool) -> list[list[FileInfo]]:
        return beside_log(self.location)

    def training_record(self, found: TrainingRecord) -> TrainingRecord:
        return self.log.record if len(self.log.record) and not self.options.logs.metrics else found

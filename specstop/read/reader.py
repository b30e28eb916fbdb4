"""A run as the commands see it: its spectra, joined with the trainer's log."""

from typing import cast

from specstop.analysis.checkpoint_spectra import CheckpointSpectra
from specstop.analysis.logged_metric import LoggedMetric, load_metric
from specstop.analysis.module_spectra import ModuleSpectra
from specstop.analysis.on_disk import saves_on_disk
from specstop.analysis.sampled import SampledCheckpoints
from specstop.analysis.spectra import LoggedSpectra, NoSpectra, Spectra
from specstop.errors import CheckpointError, MatrixError, MetricsError, SpecstopError
from specstop.hints import flag, joined, say
from specstop.options import Module, Options, PathLike
from specstop.read.checkpoints.discovery import NoCheckpointsError
from specstop.read.logs.files import is_trainers_log
from specstop.read.logs.meanings import NoSuchColumnError
from specstop.read.logs.trainer_logs import TrainerLogs, left_out, without_weights
from specstop.read.request import Request
from specstop.read.spectrum_log import is_log
from specstop.read.storage import Location, locate
from specstop.read.weights.lora import AdapterError
from specstop.rules import rule_class
from specstop.run.ledger import History


class Source:
    """With `request.record`, the histories get the training record, and may have nothing else."""

    def __init__(self, path: PathLike | Module, request: Request, options: Options) -> None:
        self.spectra, self.request, self.options = (
            _spectra(path, request, options),
            request,
            options,
        )
        self.location = self.spectra.location
        self.trainer_logs = TrainerLogs(options.logs)
        self.notes: list[str] = []
        self.metric: LoggedMetric | None = None
        self.record_only: History | None = None  # the run, while no weights can be read

    def refresh(self, growing: bool = False) -> "Source":
        """Read what is new or rewritten. With `growing`, a job may still be writing."""
        self.notes = []
        if not self.request.record:
            self.trainer_logs.set_files(
                []
            )  # a log that was named must exist, though it goes unread
        try:
            self.spectra.refresh(growing)
        except (NoCheckpointsError, CheckpointError, MatrixError) as error:
            self._do_without_weights(error, growing)
        else:
            self.record_only = None
            if self.request.record and self.spectra.histories:
                self._add_record(growing)
        if self.request.record and self.histories:
            self._add_metric(growing)
            for history in self.histories:
                history.on_disk = saves_on_disk(run, history) if (run := self.spectra.run) else None
        return self

    @property
    def histories(self) -> list[History]:
        return [self.record_only] if self.record_only else [*self.spectra.histories.values()]

    @property
    def longest(self) -> History:
        return max(self.histories, key=lambda history: len(history.checkpoints))

    def _do_without_weights(self, error: SpecstopError, growing: bool) -> None:
        """Go by the training record alone where that is what was asked for, or raise the error."""
        rule, request = rule_class(self.options.settings.rule), self.request
        absent = type(error) is NoCheckpointsError and not self.options.read.glob
        if self.spectra.histories or not (request.record and rule.works_without_weights):
            raise error
        expected = absent or isinstance(error, AdapterError)  # neither needs a word from the user
        if (expected and request.is_default) or not (absent or rule.reads_weights):
            if self._from_record(growing):
                note = f"The weights are left out, and the training loss decides: {error.message}"
                self.notes += [] if absent else [note]
                return
        elif (
            isinstance(error, MatrixError) and request.is_default and without_weights(self.location)
        ):
            hint = say(
                "{} Or pass {}, which needs no matrix.", error.hint, flag("rule", value="loss")
            )
            raise MatrixError(error.message, hint) from None
        raise error

    def _add_record(self, growing: bool) -> None:
        longest = self.longest
        self.trainer_logs.set_files(self.spectra.trainer_files(longest, growing), growing)
        found, _, self.notes = self.trainer_logs.record(longest)
        record = self.spectra.training_record(found)
        for history in self.histories:
            history.set_record(record)

    def _add_metric(self, growing: bool) -> None:
        """Trouble with a file or a metric that nobody asked for is only a note."""
        options, history, self.metric = self.options.logs, self.longest, None
        rule = rule_class(self.options.settings.rule)
        asked = options.metric or rule.name == "validation"
        lone = history.checkpoints and history.checkpoints[0].position is None
        try:
            if not lone or asked or options.metrics:
                self.metric = load_metric(self.trainer_logs, self.location, history, self.notes)
        except MetricsError as error:
            absent = isinstance(error, NoSuchColumnError)  # as in most runs
            if not growing and (asked or (options.metrics and not absent)):
                raise
            self.notes += [left_out("Metrics", error)] if asked or not absent else []
        shown = self.metric and rule.reads_validation and not options.no_validation
        for each in self.histories:
            each.set_metric(self.metric.metric if self.metric and shown else None)

    def _from_record(self, growing: bool) -> bool:
        self.trainer_logs.set_files(without_weights(self.location), growing)
        history = self.record_only or History(self.options.settings)
        record, history.unit, self.notes = self.trainer_logs.record(history)
        usable = len(record) or (record.source and self.options.settings.rule == "validation")
        if not usable and record.source and not growing:
            flags = joined(
                " or ", [flag("loss_column", value=n) for n in self.trainer_logs.loss_like[:3]]
            )
            raise NoCheckpointsError(
                f"{self.location} holds no checkpoints, and {record.source} has no training loss.",
                say("pass {}.", flags) if flags else "give the folder of the checkpoints.",
            )
        history.set_record(record)
        self.record_only = history if usable else None
        return self.record_only is not None

    def where(self, path: str) -> Location:
        """A checkpoint's path as the user would type it."""
        return self.spectra.run.locate(path) if self.spectra.run else Location(path)


def _spectra(path: PathLike | Module, request: Request, options: Options) -> Spectra:
    if isinstance(path, Module) and not request.record:
        return ModuleSpectra(path, request, options)
    location = locate(cast(PathLike, path))
    return _kind(location, request)(location, request, options)


def _kind(location: Location, request: Request) -> type[Spectra]:
    if is_log(location):
        return LoggedSpectra
    if request.record and is_trainers_log(location):
        return NoSpectra
    return SampledCheckpoints if request.sampled else CheckpointSpectra

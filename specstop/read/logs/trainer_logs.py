"""The trainer's own logs of a run: found, read when they change, and lined up."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from specstop.errors import MetricsError, OptionError, SpecstopError
from specstop.hints import flag, named, say
from specstop.options import LogOptions, as_tuple
from specstop.read.checkpoints.discovery import Run
from specstop.read.checkpoints.numbering import from_name
from specstop.read.logs.alignment import Alignment
from specstop.read.logs.files import STATE, by_kind, is_trainers_log, listing, logs_in, read_table
from specstop.read.logs.meanings import NoSuchColumnError
from specstop.read.logs.metrics_log import MetricsLog
from specstop.read.logs.table import plain_name
from specstop.read.storage import FileInfo, Location, cause, locate
from specstop.run import restarts
from specstop.run.ledger import History
from specstop.run.record import TrainingRecord


class TrainerLogs:
    """`groups` holds one log each: first the files that the user named, then those found."""

    def __init__(self, options: LogOptions) -> None:
        self.options = options
        self.groups: list[list[FileInfo]] = []
        self.modified = 0.0  # of the log that gave the record
        self._growing = False
        self.loss_like: list[str] = []  # columns that may be the training loss, where none is known
        self.first_error: SpecstopError | None = None  # why `aligned` first passed a log over
        self._logs: dict[tuple[tuple[FileInfo, ...], bool], MetricsLog | SpecstopError] = {}

    def set_files(self, found: list[list[FileInfo]], growing: bool = False) -> None:
        given = [
            entry
            for file in as_tuple(self.options.metrics or None)
            for entry in _expand(locate(file), growing)
        ]
        self.groups, self._growing = [given] * bool(given) + found, growing
        self._logs = {k: log for k, log in self._logs.items() if list(k[0]) in self.groups}

    def is_given(self, group: list[FileInfo]) -> bool:
        return bool(self.options.metrics) and group is self.groups[0]

    def read(self, group: list[FileInfo], beside_weights: bool = False) -> MetricsLog:
        """Of unrelated logs that lie beside checkpoints, the latest is taken for theirs."""
        key, options = (tuple(group), beside_weights and not self.is_given(group)), self.options
        if key not in self._logs:
            try:
                tables = [read_table(entry.location, options, self._growing) for entry in group]
                self._logs[key] = MetricsLog.of(tables, options, latest_wins=key[1])
            except (MetricsError, OptionError) as error:
                self._logs[key] = error
        if isinstance(log := self._logs[key], SpecstopError):
            raise log
        return log

    def aligned(
        self, history: History, notes: list[str]
    ) -> Iterator[tuple[Alignment, list[FileInfo]]]:
        """Each log in turn. Beside weights, trouble with a file that nobody named is a note."""
        positions = [
            checkpoint.at for checkpoint in history.checkpoints if checkpoint.position is not None
        ]
        unit = history.unit if history.checkpoints else None
        self.first_error = None
        for group in self.groups:
            try:
                log = self.read(group, beside_weights=bool(positions))
                yield Alignment(log, unit, positions, self.options.steps_per_epoch), group
            except (MetricsError, OptionError) as error:
                if not self._growing and (
                    self.is_given(group) or (not history.checkpoints and group is self.groups[0])
                ):
                    raise
                self.first_error = self.first_error or error
                notes.append(left_out("Metrics", error))

    def record(self, history: History) -> tuple[TrainingRecord, str, list[str]]:
        """The training record, the unit that it is in, and what the user should know of it."""
        notes: list[str] = []
        found, unit, options = TrainingRecord(), history.unit, self.options
        for alignment, group in self.aligned(history, notes):
            try:
                record = alignment.record()
            except MetricsError as error:
                if not self._growing and (options.loss_column or not history.checkpoints):
                    raise
                notes.append(left_out("The training loss is", error))
                continue
            names = alignment.log.table.columns
            self.loss_like = [n for n in names if "loss" in n and not re.match("val|eval|test", n)]
            if len(record) or not found.source:
                found, unit = (
                    replace(record, finished=record.finished or found.finished),
                    alignment.unit,
                )
                self.modified = max(entry.modified for entry in group)
            if len(record):
                notes += alignment.notes
                break
        for meaning in ("loss", "lr", "step", "epoch"):
            name = getattr(options, f"{meaning}_column")
            if (
                name
                and plain_name(name) not in ("none", found.columns.get(meaning))
                and not self._growing
            ):
                raise NoSuchColumnError(
                    say(
                        "{} has no column {} for {}.",
                        found.source or "the run",
                        name,
                        named(f"{meaning}_column"),
                    ),
                    "give the name as the log has it.",
                )
        return found, unit, notes


def left_out(what: str, error: SpecstopError) -> str:
    return f"{what} left out: {error.message} To use it, {error.hint}"


def _expand(file: Location, growing: bool) -> list[FileInfo]:
    try:
        entry = file.stat()
    except OSError as error:
        if growing:
            return []
        raise MetricsError(f"{file} cannot be read: {cause(error)}.", "check the path.") from None
    if entry.is_dir and not (groups := by_kind(logs_in(file, everywhere=True))):
        raise MetricsError(
            f"{file} holds no log that specstop knows.", say("give {} the file.", flag("metrics"))
        )
    return groups[0] if entry.is_dir else [entry]


def beside_run(run: Run, history: History, growing: bool) -> list[list[FileInfo]]:
    groups = by_kind(_around(run, history, growing))
    return [g for g in groups if not (growing and restarts.predates_job(g, history.checkpoints))]


def _around(run: Run, history: History, growing: bool) -> list[FileInfo]:
    """The logs in the run, in the folder around it, and in its last checkpoint."""
    found = []
    for folder in (*run.earlier, run.folder):
        inner = "checkpoint" in folder.absolute().name.split("_")[0] or folder != run.root
        found += logs_in(folder) or (logs_in(folder.parent) if inner else [])
    if not history.checkpoints:
        return found
    last = history.checkpoints[-1].snapshot
    own = [e for e in listing(run.root / last.path) if e.name == STATE] if last.path != "." else []
    if len(run.candidates) == 1 and own:
        return own
    if growing or (own and history.snapshots(dropped=True)):
        found = [e for e in found if e.name != STATE or not restarts.predates_save(e, last)]
    states = [entry for entry in found if entry.name == STATE]
    if own and states and restarts.state_continues(own[0].location, states[-1].location):
        own = []
    return [entry for entry in found if entry.name != STATE] + (own or states[-1:])


def beside_log(log: Location) -> list[list[FileInfo]]:
    """NAME.csv beside NAME.jsonl, or else whatever logs lie there."""
    stem = log.name.rpartition(".")[0]
    named = [
        entry for entry in listing(log.parent) if entry.name in (f"{stem}.csv", f"{stem}.json")
    ]
    return (
        [named] if named else by_kind(e for e in logs_in(log.parent, depth=0) if e.name != log.name)
    )


def without_weights(location: Location) -> list[list[FileInfo]]:
    """The logs of a run that has no checkpoint to go by."""
    if is_trainers_log(location):
        return [[location.stat()]]
    found = logs_in(location)
    saves = [(from_name(e.name, True).step, e) for e in listing(location) if e.is_dir]
    for _, folder in sorted(((s, e) for s, e in saves if s is not None), key=lambda pair: -pair[0]):
        found += [] if any(e.name == STATE for e in found) else logs_in(folder.location)
    if not found and len(by_folder := {e.location.parent for e in logs_in(location, True, 2)}) == 1:
        found = logs_in(by_folder.pop())
    return by_kind(found)


def resumed(runs: Sequence[Run], trainer_logs: TrainerLogs) -> Run | None:
    """Several folders as one run, if the log of each later one begins where no run starts."""
    clocks = []
    for run in runs:
        groups = by_kind(logs_in(run.folder) or logs_in(run.folder.parent))
        try:
            clocks.append(trainer_logs.read(groups[0]).clock if groups else np.empty(0))
        except SpecstopError:
            return None
    order = restarts.resume_order(clocks)
    return None if order is None else restarts.join_runs([runs[index] for index in order])

"""The files of one log joined, with what a restart has replaced taken out."""

import posixpath
from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np

from specstop.errors import MetricsError
from specstop.hints import flag, say
from specstop.options import LogOptions
from specstop.read.logs import conventions
from specstop.read.logs.meanings import by_split, find, is_position
from specstop.read.logs.table import Column, Table
from specstop.run.restarts import counted_afresh, replaced_rows, resume_order, resumed_at
from specstop.spectral.spectrum import Floats


@dataclass
class MetricsLog:
    """`steps` and `epochs` have a value for each row of `table`: NaN where the log has none."""

    table: Table
    steps: Floats
    epochs: Floats
    used: dict[str, str]  # the column for each meaning
    trouble: MetricsError | None = None  # why there is no training loss
    notes: tuple[str, ...] = ()

    @classmethod
    def of(
        cls, tables: list[Table], options: LogOptions, latest_wins: bool = False
    ) -> "MetricsLog":
        """With `latest_wins`, a last part that starts afresh is taken alone, and not refused."""
        parts = [cls._of_one(table, options) for table in tables]
        try:
            _check_one_run(parts)
        except MetricsError:
            if not latest_wins or _start(parts[-1]):
                raise
            folder = _job(parts[-1])
            alone = [part for part in parts if _job(part) == folder]
            note = f"Of {len(parts)} logs that are not one run, only the last is read: {folder}."
            return replace(cls._of_parts(alone), notes=(note,))
        return cls._of_parts(parts)

    @staticmethod
    def _of_parts(parts: "list[MetricsLog]") -> "MetricsLog":
        log = parts[0] if len(parts) == 1 else _joined(sorted(parts, key=_start))
        loss = log.used.get("loss")
        if loss:
            conventions.separate_clocks(log.steps, log.epochs, log.table.columns[loss].rows)
        closing = conventions.closing_rows(log.steps, log.epochs, log.table.dense(loss))
        log.steps[closing] = log.epochs[closing] = np.nan
        if loss:  # a restart shows first in what is logged most often
            rows = log.table.columns[loss].rows
            clock = log.epochs if np.isnan(log.steps[rows]).all() else log.steps
            log._check_restarts(rows)
            gone = replaced_rows(clock, rows)
            if clock is log.steps:  # rows that have only an epoch are replaced by that
                gone |= np.isnan(clock) & replaced_rows(log.epochs, rows)
            log.steps[gone] = log.epochs[gone] = np.nan
        return log

    @classmethod
    def _of_one(cls, table: Table, options: LogOptions) -> "MetricsLog":
        conventions.rename_columns(table)
        conventions.drop_trainer_summary(table, find(table, "step", options.step_column))
        step = find(table, "step", options.step_column)
        epoch = find(table, "epoch", options.epoch_column)
        steps, epochs = table.dense(step), table.dense(epoch)
        for name, values in ((step, steps), (epoch, epochs)):
            if (bad := values[(values < 0) | (values >= 2**53)]).size:
                raise MetricsError(
                    f"{table.source} has {bad[0]:g} under {name}, which is negative or too large.",
                    say(
                        "take that row out, or name another {} or {}.",
                        flag("step_column"),
                        flag("epoch_column"),
                    ),
                )
        by_split(table, (step, epoch))
        used, trouble = (
            {"step": step, "epoch": epoch, "lr": find(table, "lr", options.lr_column)},
            None,
        )
        try:
            used["loss"] = find(table, "loss", options.loss_column)
        except MetricsError as error:
            trouble = error
        for name in [
            name for name in table.columns if is_position(name, (step or "", epoch or ""))
        ]:
            del table.columns[name]
        return cls(table, steps, epochs, {k: name for k, name in used.items() if name}, trouble)

    @property
    def clock(self) -> Floats:
        """The step of each row or, in a log without steps, its epoch."""
        return self.steps if "step" in self.used else self.epochs

    def column(self, name: str) -> Column:
        """Its rows that stand, in order. Of several at one step, the last."""
        rows, values = self.table.columns[name]
        by_step = not np.isnan(self.steps[rows]).all()
        clock = self.steps if by_step else self.epochs
        placed = ~np.isnan(clock[rows])
        rows, values = rows[placed], values[placed]
        self._check_restarts(rows)
        keep = ~replaced_rows(clock, rows)[rows]
        if by_step or name != self.used.get("loss"):
            keep &= np.diff(clock[rows], append=np.inf) != 0
        return Column(rows[keep], values[keep])

    def _check_restarts(self, rows: np.ndarray) -> None:
        steps = self.steps[rows]
        if (back := counted_afresh(steps, self.epochs[rows])) is not None:
            raise MetricsError(
                f"{self.table.source} has steps that start again, as in each epoch or for each of "
                f"several runs: {steps[back]:g} follows {steps[back - 1]:g}.",
                say(
                    "name a column that counts all steps with {}, pass {} to go by epochs, or give "
                    "{} the files of one run.",
                    flag("step_column"),
                    flag("step_column", value="none"),
                    flag("metrics"),
                ),
            )


def _job(part: MetricsLog) -> str:
    """TensorBoard's files in one folder are one log. Any other file stands alone."""
    source = part.table.source
    return posixpath.dirname(source) if ".tfevents." in source else source


def _check_one_run(parts: list[MetricsLog]) -> None:
    """Logs of the same series must continue one another. Different series lie side by side."""
    series: dict[object, dict[str, list[Floats]]] = defaultdict(lambda: defaultdict(list))
    for part in parts if len(parts) > 1 else ():
        if len(np.unique(part.clock[~np.isnan(part.clock)])) > 1:  # and not a mere summary
            held = "loss" in part.used or frozenset(part.table.columns)
            series[held][_job(part)].append(part.clock)
    for jobs in series.values():
        if len(jobs) > 1 and resume_order(list(map(np.concatenate, jobs.values()))) is None:
            listing = "".join(f"\n  {job}" for job in list(jobs)[-10:])
            raise MetricsError(
                f"these {len(jobs)} logs do not continue one another, so they are not one run:"
                + listing,
                say("pass {} for each part of the one run that you mean.", flag("metrics", "FILE")),
            )


def _start(log: MetricsLog) -> float:
    return resumed_at(log.clock)


def _joined(parts: list[MetricsLog]) -> MetricsLog:
    last = parts[-1].table
    table = Table(
        ", ".join(part.table.source for part in parts), 0, {}, {}, {}, last.planned, last.finished
    )
    table.shuffled, table.chosen = last.shuffled, last.chosen
    used: dict[str, str] = {}
    for part in parts:
        used = part.used | used
        same = {name: used[meaning] for meaning, name in part.used.items()}
        for name, (rows, values) in part.table.columns.items():
            table.add(same.get(name, name), Column(rows + table.size, values))
        table.size += part.table.size
        table.unreadable |= part.table.unreadable
    steps, epochs = (
        np.concatenate([getattr(p, key) for p in parts]) for key in ("steps", "epochs")
    )
    return MetricsLog(
        table, steps, epochs, used, next((p.trouble for p in parts if p.trouble), None)
    )

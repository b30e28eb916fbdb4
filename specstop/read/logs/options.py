"""What a user may say about a trainer's log."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from specstop.errors import OptionError
from specstop.keywords import PathLike
from specstop.read.storage import Location, locate
from specstop.settings import GOALS, check_number


@dataclass(frozen=True)
class RecordOptions:
    metrics: PathLike | Sequence[PathLike] | None = None
    metric: str | None = None
    metric_goal: str | None = None
    loss_column: str | None = None
    lr_column: str | None = None
    step_column: str | None = None
    epoch_column: str | None = None
    steps_per_epoch: float | None = None
    no_validation: bool = False

    def __post_init__(self) -> None:
        if self.metric_goal not in (None, *GOALS):
            raise OptionError(f"--metric-goal is {self.metric_goal!r}.", "choose min or max.")
        if self.steps_per_epoch is not None:
            check_number("--steps-per-epoch", self.steps_per_epoch)

    @property
    def columns(self) -> list[str]:
        """Every column that the user named."""
        names = self.metric, self.loss_column, self.lr_column, self.step_column, self.epoch_column
        return [name for name in names if name]

    @property
    def files(self) -> list[Location]:
        if isinstance(self.metrics, str | os.PathLike):
            return [locate(self.metrics)] if self.metrics else []
        return [locate(path) for path in self.metrics or ()]

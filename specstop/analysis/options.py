"""The keyword arguments of the public functions. Each is the flag of the same name."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal, TypedDict

from specstop.errors import OptionError
from specstop.execution.cluster import Cluster
from specstop.execution.executors import Executor, Threads
from specstop.records.options import RecordOptions
from specstop.runs.options import ReadOptions
from specstop.runs.storage import PathLike
from specstop.settings import Settings, check_count

Progress = Callable[[int, int], None]  # called with how much is done, and of how much


class _Tail(TypedDict, total=False):
    x_min: float | Literal["auto"] | None
    p_threshold: float
    min_tail: int


class _Layout(TypedDict, total=False):
    within: str | None
    config: PathLike | None
    heads: int | None
    kv_heads: int | None
    layout: str | None


class FileOptions(_Layout, total=False):
    glob: str | None
    position_regex: str | None
    base: PathLike | None


class FitOptions(_Tail, FileOptions, total=False):
    log: PathLike | None
    jobs: int | None
    scheduler: str | None
    device: str | None
    progress: Progress | None


class BacktestOptions(FitOptions, total=False):
    C: float
    metrics: PathLike | Sequence[PathLike] | None
    metric: str | None
    metric_goal: str | None
    loss_column: str | None
    lr_column: str | None
    step_column: str | None
    epoch_column: str | None
    steps_per_epoch: float | None


class ScanOptions(BacktestOptions, total=False):
    rule: str


class MonitorOptions(_Tail, _Layout, total=False):
    rule: str
    C: float
    log: PathLike | None
    device: str | None
    steps_per_epoch: float | None


@dataclass(frozen=True)
class WorkOptions:
    log: PathLike | None = None
    jobs: int | None = None
    scheduler: str | None = None
    device: str | None = None
    progress: Progress | None = None

    def __post_init__(self) -> None:
        if self.jobs is not None:
            check_count("--jobs", self.jobs)

    def executor(self, share_cores: bool = False) -> Executor:
        if self.scheduler:
            return Cluster(self.scheduler)
        # Two threads keep a device busy: one reads while the other solves.
        return Threads(self.jobs or (2 if self.device else None), share_cores)


@dataclass(frozen=True)
class Options:
    """The keyword arguments, checked. Every function accepts all, as the first release did."""

    settings: Settings
    read: ReadOptions
    work: WorkOptions
    record: RecordOptions

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "Options":
        if unknown := set(given) - ScanOptions.__optional_keys__:
            known = ", ".join(ScanOptions.__annotations__)
            raise OptionError(
                f"there is no option {min(unknown)!r}.", f"the shared ones are {known}."
            )

        def own(kind: Any) -> Any:
            return kind(**{f.name: given[f.name] for f in fields(kind) if f.name in given})

        return cls(*(own(field.type) for field in fields(cls)))

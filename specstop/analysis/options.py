"""The shared keyword arguments, checked and sorted by the part of specstop that needs them."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from specstop.errors import OptionError
from specstop.execution.cluster import Cluster
from specstop.execution.executors import Executor, Threads
from specstop.keywords import PathLike, Progress, ScanOptions
from specstop.read.logs.options import RecordOptions
from specstop.runs.options import ReadOptions
from specstop.settings import Settings, check_count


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

    def __post_init__(self) -> None:
        if self.record.no_validation and self.settings.rule == "validation":
            raise OptionError(
                "--rule validation and --no-validation exclude each other.", "choose one."
            )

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

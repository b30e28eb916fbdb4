"""The keyword arguments that the public functions share. Each is the flag of the same name."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal, TypedDict

from specstop.checkpoints.options import ReadOptions
from specstop.checkpoints.storage import PathLike
from specstop.errors import OptionError
from specstop.settings import Settings, check_count

Progress = Callable[[int, int], None]  # called with how much is done, and of how much


class Options(TypedDict, total=False):
    rule: str
    x_min: float | Literal["auto"] | None
    C: float
    p_threshold: float
    min_tail: int
    glob: str | None
    position_regex: str | None
    within: str | None
    config: PathLike | None
    heads: int | None
    kv_heads: int | None
    layout: str | None
    base: PathLike | None
    log: PathLike | None
    jobs: int | None
    scheduler: str | None
    device: str | None
    progress: Progress | None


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


def split(options: Mapping[str, Any]) -> tuple[Settings, ReadOptions, WorkOptions]:
    if unknown := set(options) - Options.__optional_keys__:
        known = ", ".join(Options.__annotations__)
        raise OptionError(f"there is no option {min(unknown)!r}.", f"the shared ones are {known}.")

    def own(kind: Any) -> Any:
        return kind(**{f.name: options[f.name] for f in fields(kind) if f.name in options})

    return own(Settings), own(ReadOptions), own(WorkOptions)

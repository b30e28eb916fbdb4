"""The options that several commands share, each declared once.

A declaration gives the keyword argument, the flag of the same name, and the help of both.
This module imports no numerical library, so that `--help` is quick.
"""

import inspect
import os
import re
import textwrap
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, wraps
from typing import (
    Annotated,
    Any,
    Literal,
    NamedTuple,
    Protocol,
    TypedDict,
    TypeVar,
    cast,
    get_args,
    runtime_checkable,
)

from specstop.errors import SpecstopError
from specstop.settings import GOALS, LAYOUTS, RULES, Settings

PathLike = str | os.PathLike[str]
Progress = Callable[[int, int], None]
F = TypeVar("F", bound=Callable[..., Any])


@runtime_checkable
class Module(Protocol):
    """A torch module, as far as specstop needs one."""

    def named_parameters(self) -> Any: ...


@dataclass(frozen=True)
class Flag:
    """`metavar` names the value. A flag without one is a switch."""

    metavar: str
    help: str
    parse: type = str
    choices: Sequence[str] = ()
    repeated: bool = False


class RuleOption(TypedDict, total=False):
    """The verdict"""

    rule: Annotated[
        str, Flag("RULE", f"What decides: {', '.join(RULES)}. peak is the paper's.", choices=RULES)
    ]


class PatienceOption(TypedDict, total=False):
    """The verdict"""

    patience: Annotated[
        int, Flag("N", "How long a best value must stand, for validation and a live peak.", int)
    ]


class NoValidationOption(TypedDict, total=False):
    """Validation"""

    no_validation: Annotated[bool, Flag("", "Decide without the validation metric.")]


class TailOptions(TypedDict, total=False):
    """The power-law fit"""

    x_min: Annotated[
        float | Literal["auto"] | None,
        Flag("X|auto", "The eigenvalue at which the tail starts. [default: auto; 0.1 for peak]"),
    ]
    p_threshold: Annotated[float, Flag("P", "A tail counts as heavy if p is below this.", float)]
    min_tail: Annotated[int, Flag("N", "The fewest eigenvalues in a tail.", int)]


class IndicatorOption(TypedDict, total=False):
    """The power-law fit"""

    C: Annotated[
        float, Flag("C", "The indicator allows a tail of n values a misfit of C / sqrt(n).", float)
    ]


class PaceOption(TypedDict, total=False):
    """The trainer's log"""

    steps_per_epoch: Annotated[float | None, Flag("N", "For a loss that has no epochs.", float)]


class ColumnOptions(PaceOption, total=False):
    """The trainer's log"""

    metrics: Annotated[
        PathLike | Sequence[PathLike] | None,
        Flag("FILE", "The trainer's log, if it is not found. Several are joined.", repeated=True),
    ]
    loss_column: Annotated[str | None, Flag("NAME", "The column of the training loss, or none.")]
    lr_column: Annotated[str | None, Flag("NAME", "The column of the learning rate, or none.")]
    step_column: Annotated[str | None, Flag("NAME", "The column of the step, or none.")]
    epoch_column: Annotated[str | None, Flag("NAME", "The column of the epoch, or none.")]


class MetricOptions(TypedDict, total=False):
    """Validation"""

    metric: Annotated[
        str | None, Flag("NAME", "The validation metric. [default: the validation loss]")
    ]
    metric_goal: Annotated[
        str | None, Flag("min|max", "Which way is better, if its name does not say.", choices=GOALS)
    ]


class PartOptions(TypedDict, total=False):
    """Reading the weights"""

    within: Annotated[str | None, Flag("KEY", "The part of a nested file to read, such as ema.")]
    config: Annotated[PathLike | None, Flag("PATH", "The model's config.json, if it is not found.")]


class LayoutOptions(PartOptions, total=False):
    """Reading the weights"""

    heads: Annotated[int | None, Flag("N", "Attention heads, where Q, K and V are fused.", int)]
    kv_heads: Annotated[int | None, Flag("N", "Key/value heads, where they are fused.", int)]
    layout: Annotated[str | None, Flag("|".join(LAYOUTS), "How one tensor holds Q, K and V.")]


class FindOptions(TypedDict, total=False):
    """Finding the checkpoints"""

    glob: Annotated[str | None, Flag("PATTERN", "Take these files or folders as the checkpoints.")]
    position_regex: Annotated[
        str | None, Flag("REGEX", "Where a path has its number, as a group named epoch or step.")
    ]


class BaseOption(TypedDict, total=False):
    """Reading the weights"""

    base: Annotated[
        PathLike | None, Flag("MODEL", "An adapter's base: a path, or a Hub id in the local cache.")
    ]


class FileOptions(LayoutOptions, FindOptions, BaseOption, total=False): ...


class SolveOptions(TypedDict, total=False):
    """Speed"""

    log: Annotated[PathLike | None, Flag("FILE", "Keep the eigenvalues here, and reuse them.")]
    device: Annotated[str | None, Flag("DEVICE", "Solve through torch there, such as on cuda.")]


class ThreadOptions(TypedDict, total=False):
    """Speed"""

    jobs: Annotated[int | None, Flag("N", "Threads. [default: all cores, within memory]", int)]
    progress: Annotated[Progress | None, None]  # it has no flag


class WorkerOptions(SolveOptions, ThreadOptions, total=False):
    """Speed"""

    scheduler: Annotated[str | None, Flag("ADDRESS", "Do the work on this Dask cluster.")]


class AverageOptions(ColumnOptions, PartOptions, FindOptions, ThreadOptions, total=False): ...


class DiffOptions(TailOptions, PartOptions, ThreadOptions, total=False): ...


class FitOptions(TailOptions, FileOptions, WorkerOptions, total=False): ...


class SurveyOptions(RuleOption, IndicatorOption, FitOptions, total=False): ...


class BacktestOptions(
    PatienceOption, MetricOptions, ColumnOptions, IndicatorOption, FitOptions, total=False
): ...


class ScanOptions(RuleOption, NoValidationOption, BacktestOptions, total=False): ...


class MonitorOptions(
    RuleOption,
    PatienceOption,
    NoValidationOption,
    MetricOptions,
    PaceOption,
    IndicatorOption,
    TailOptions,
    LayoutOptions,
    SolveOptions,
    total=False,
): ...


# Each option belongs to the first of these that has it, whose docstring is its heading in --help.
GROUPS = (
    *(RuleOption, PatienceOption, NoValidationOption, MetricOptions, PaceOption, ColumnOptions),
    *(IndicatorOption, TailOptions, LayoutOptions, BaseOption, FindOptions, WorkerOptions),
)


class Keyword(NamedTuple):
    name: str
    type: Any
    default: object
    flag: Flag | None
    heading: str

    @property
    def help(self) -> str:
        text = self.flag.help if self.flag else "Called with how much is done, and of how much."
        return f"{text} [default: {self.default}]" if self.default else text


def keywords(declared: type) -> list[Keyword]:
    found = []
    for name, annotation in declared.__annotations__.items():
        kind, flag = get_args(annotation)
        heading = next(group.__doc__ for group in GROUPS if name in group.__annotations__)
        default = getattr(Settings, name, False if kind is bool else None)
        found.append(Keyword(name, kind, default, flag, heading or ""))
    return found


hints_name_flags = ContextVar("hints_name_flags", default=False)  # true on the command line


def public(function: F) -> F:
    """Spell out `**options` for `help()`, and let errors name arguments rather than flags."""
    signature = inspect.signature(function)
    own = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
    packed = [p.annotation for p in signature.parameters.values() if p not in own]
    shared = [keyword for each in packed for keyword in keywords(get_args(each)[0])]

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except SpecstopError as error:
            if not hints_name_flags.get():
                error.message = as_arguments(error.message)
                error.hint = error.hint and as_arguments(error.hint)
                error.args = error.message, error.hint
            raise

    kind = inspect.Parameter.KEYWORD_ONLY
    own += [inspect.Parameter(k.name, kind, default=k.default, annotation=k.type) for k in shared]
    call.__signature__ = signature.replace(parameters=own)  # type: ignore[attr-defined]
    lines = [textwrap.fill(f"{k.name}: {k.help}", 88, subsequent_indent="    ") for k in shared]
    call.__doc__ = "\n".join([inspect.getdoc(function) or "", "", *lines]).strip()
    return cast(F, call)


@cache
def _flag_pattern() -> re.Pattern[str]:
    words = "|".join((*RULES, *GOALS, *LAYOUTS, "auto", "none"))
    value = rf"(?P<plain>[A-Z]+\b|'[^']*')|(?P<word>(?:{words})(?:(?:\|| or )(?:{words}))?)\b"
    return re.compile(rf"`[^`]*`|(?<!\S)--(?P<name>[a-zA-Z][a-z-]*)(?![\w/])(?: (?:{value}))?")


def as_arguments(text: str) -> str:
    """A message with `--kv-heads N` as `kv_heads=N`. Commands in backticks stay as they are."""

    def argument(found: re.Match[str]) -> str:
        if not found["name"]:
            return found[0]
        name = found["name"].replace("-", "_")
        if found["word"]:
            return f"{name}=" + " or ".join(map(repr, re.split(r"\|| or ", found["word"])))
        return f"{name}={found['plain'] or ''}"

    return re.sub(r"= (is|are|has) ", r" \1 ", _flag_pattern().sub(argument, text))

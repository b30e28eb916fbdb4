"""The options of the method, checked once. Imports nothing heavy."""

import math
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Literal

from specstop.errors import OptionError

RULES = ("auto", "loss", "window", "peak", "validation")
LAYOUTS = ("stacked", "per-head")
GOALS = ("min", "max")
PAPER_X_MIN = 0.1
PATIENCE = 5


def check_number(flag: str, value: object, above: float = 0, below: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, Real) or not above < float(value) < below:
        limits = f"above {above:g}" if below == math.inf else f"between {above:g} and {below:g}"
        raise OptionError(f"{flag} is {value!r}.", f"give a finite number {limits}.")


def check_count(flag: str, value: object, least: int = 1, most: float = math.inf) -> None:
    if (
        isinstance(value, bool)
        or not isinstance(value, Integral)
        or not least <= int(value) <= most
    ):
        limits = f"of at least {least}" if most == math.inf else f"from {least} to {most:,}"
        raise OptionError(f"{flag} is {value!r}.", f"give a whole number {limits}.")


@dataclass(frozen=True)
class Settings:
    """How tails are fitted and which rule decides."""

    rule: str = "auto"
    x_min: float | Literal["auto"] | None = None
    C: float = 2.0
    p_threshold: float = 0.1
    min_tail: int = 10
    patience: int = PATIENCE

    def __post_init__(self) -> None:
        if self.rule not in RULES:
            raise OptionError(f"--rule is {self.rule!r}.", f"choose one of {', '.join(RULES)}.")
        if self.x_min not in (None, "auto"):
            check_number("--x-min", self.x_min)
        check_number("--C", self.C)
        check_number("--p-threshold", self.p_threshold, below=1)
        check_count("--min-tail", self.min_tail, least=2)
        check_count("--patience", self.patience)

    @property
    def fixed_x_min(self) -> float | None:
        """The threshold, where the user gave it as a number."""
        return None if self.x_min is None or self.x_min == "auto" else float(self.x_min)

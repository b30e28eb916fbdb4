"""What a user may say about how to find and read checkpoints."""

import os
import re
from dataclasses import dataclass

from specstop.errors import OptionError
from specstop.keywords import PathLike
from specstop.settings import LAYOUTS, check_count


@dataclass(frozen=True)
class ReadOptions:
    glob: str | None = None
    position_regex: str | None = None
    within: str | None = None
    config: PathLike | None = None
    heads: int | None = None
    kv_heads: int | None = None
    layout: str | None = None
    base: PathLike | None = None

    def __post_init__(self) -> None:
        for flag, count in (("--heads", self.heads), ("--kv-heads", self.kv_heads)):
            if count is not None:
                check_count(flag, count)
        if self.layout not in (None, *LAYOUTS):
            raise OptionError(f"--layout is {self.layout!r}.", f"choose {' or '.join(LAYOUTS)}.")
        if self.position_regex is not None:
            try:
                if not re.compile(self.position_regex).groups:
                    raise re.error("it has no group")
            except re.error as error:
                raise OptionError(
                    f"--position-regex {self.position_regex!r} cannot be used: {error}.",
                    r"put the number in a group, as in 'e(?P<epoch>\d+)' or '_(?P<step>\d+)'.",
                ) from None

    def signature(self) -> str:
        """The options that change what a file yields, as text. Empty for the defaults."""
        given = {name: value for name, value in vars(self).items() if value and name != "glob"}
        return " ".join(
            f"{name}={os.path.abspath(value) if name in ('config', 'base') else value}"
            for name, value in given.items()
        )

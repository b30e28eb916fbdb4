"""The flags of the commands, and their help in groups."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, TypeVar

import click

from specstop.errors import OptionError
from specstop.keywords import GROUPS, Keyword, keywords

F = TypeVar("F", bound=Callable[..., Any])
OWN, OUTPUT = "Options", "Output"


class Option(click.Option):
    def __init__(self, *names: Any, heading: str = OWN, **more: Any) -> None:
        super().__init__(*names, **more)
        self.heading = heading


class Command(click.Command):
    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        groups = defaultdict(list)
        for param in self.get_params(ctx):
            if isinstance(param, click.Option) and (record := param.get_help_record(ctx)):
                groups[getattr(param, "heading", OWN)].append(record)
        for heading in dict.fromkeys([OWN, OUTPUT, *(str(group.__doc__) for group in GROUPS)]):
            if groups[heading]:
                with formatter.section(heading):
                    formatter.write_dl(groups[heading])


def command(
    short_help: str, *examples: str, name: str | None = None
) -> Callable[[Callable[..., Any]], click.Command]:
    epilog = "\b\nExample:\n" + "\n".join(f"  specstop {line}" for line in examples)
    return click.command(name, Command, short_help=short_help, epilog=epilog)


def option(flag: str, metavar: str, help: str, **more: Any) -> Callable[[F], F]:
    """Left out, its value is None, and the function's own default applies."""
    name = more.pop("name", flag[2:].replace("-", "_"))
    more |= {"metavar": metavar} if metavar else {"is_flag": True}
    return click.option(flag, name, cls=Option, help=help, **more)


def _together(*decorators: Callable[[Any], Any]) -> Callable[[F], F]:
    def apply(function: F) -> F:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return apply


def shared(declared: type) -> Callable[[F], F]:
    """A flag for each keyword of one of the declarations in `specstop.keywords`."""
    return _together(*(_flag(keyword) for keyword in keywords(declared) if keyword.flag))


def _flag(keyword: Keyword) -> Callable[[F], F]:
    flag = keyword.flag
    assert flag
    more: dict[str, Any] = {"heading": keyword.heading, "multiple": flag.repeated}
    if flag.metavar:
        more["type"] = click.Choice(flag.choices) if flag.choices else flag.parse
    if keyword.name == "x_min":
        more["callback"] = _x_min
    return option("--" + keyword.name.replace("_", "-"), flag.metavar, keyword.help, **more)


def _x_min(ctx: click.Context, param: click.Parameter, text: str | None) -> float | str | None:
    if text is None or text.lower() == "auto":
        return text and "auto"
    try:
        return float(text)
    except ValueError:
        raise OptionError(f"--x-min is {text!r}.", "give a number above 0, or auto.") from None


def matrix(patterns: bool = False) -> Callable[[F], F]:
    more = " * matches several." * patterns
    return option(
        "--matrix",
        "NAME",
        f"A name or tensor key.{more} [default: the first V that trains, as en.0.s.a.v]",
    )


formats = _together(
    option("--json", "", "Print JSON.", name="as_json", heading=OUTPUT),
    option("--csv", "", "Print CSV.", name="as_csv", heading=OUTPUT),
)
plot = option("--plot", "FILE", "Draw the figure to a .png, .svg or .pdf file.", heading=OUTPUT)

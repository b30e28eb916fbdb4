"""Where trainers leave their logs, and the reader for each."""

import io
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import chain, islice, takewhile

from specstop.errors import CheckpointError, MetricsError
from specstop.options import LogOptions
from specstop.read.checkpoints.numbering import SUFFIX
from specstop.read.logs import delimited, events, json_lines, trainer_state
from specstop.read.logs.meanings import is_position
from specstop.read.logs.table import Table, plain_name
from specstop.read.storage import FileInfo, Location, cause

STATE = "trainer_state.json"
EVENTS_MARK = b"brain.Event"
EVENTS = r".*\.tfevents\..*"
KINDS = (  # the first that has a column supplies it
    r"metrics\.csv",
    r"trainer_state\.json",
    r"(trainer_log|train(ing)?(_log)?|log(ging)?|metrics|history)\.jsonl",
    r"(summary|log|train(ing)?_log|history)\.csv",
    EVENTS,
    r"wandb_export.*\.csv",
    r"scalars\.json",
)
LOG_FOLDERS = re.compile(
    r"logs?|runs|tensorboard|tb(_logs)?|lightning_logs|csv_logs|vis_data|\d{8}_\d{6}", re.I
)
TEXT_FILES = re.compile(
    r"(?!.*(config|token|vocab|merges)).*\.(csv|tsv|jsonl?|ndjson|log|txt)", re.I
)
HEAD_BYTES = 2**16
BENEATH = 3


def listing(folder: Location) -> list[FileInfo]:
    with suppress(OSError):
        return folder.entries()
    return []


def kind_of(name: str) -> int | None:
    return next((i for i, kind in enumerate(KINDS) if re.fullmatch(kind, name, re.I)), None)


def is_trainers_log(location: Location) -> bool:
    """Whether a file that the user gave holds text or events, and so no weights."""
    with suppress(OSError), location.open() as file:
        start = file.read(512)
        text = start.decode(json.detect_encoding(start), "replace")
        events = re.fullmatch(EVENTS, location.name) or EVENTS_MARK in start
        return bool(events or (text and "\0" not in text and not SUFFIX.search(location.name)))
    return False


@lru_cache(maxsize=256)
def _holds_a_loss(entry: FileInfo) -> bool:
    """Whether the start of a text file reads as a log with a step or an epoch, and a loss."""
    with suppress(OSError, ValueError, RecursionError, MetricsError), entry.location.open() as file:
        start = file.read(HEAD_BYTES)
        lines = start.decode(json.detect_encoding(start), "replace").splitlines(keepends=True)
        whole = lines if len(start) < HEAD_BYTES else lines[:-1]
        names = _parse(entry.name, iter(whole), LogOptions(), growing=False).columns
        return any(map(is_position, names)) and any("loss" in name for name in names)
    return False


def logs_in(folder: Location, everywhere: bool = False, depth: int = BENEATH) -> list[FileInfo]:
    """The logs in a folder and beneath its `logs` or `runs`; or beneath any that it has.

    Where no file has a trainer's name for its log, they are known by what they hold.
    """
    entries = listing(folder)
    files = [entry for entry in entries if not entry.is_dir]
    found = [entry for entry in files if kind_of(entry.name) is not None]
    for entry in entries if depth else ():
        if entry.is_dir and (everywhere or LOG_FOLDERS.fullmatch(entry.name)):
            found += logs_in(entry.location, True, depth - 1)
    return found or [e for e in files if TEXT_FILES.fullmatch(e.name) and _holds_a_loss(e)]


def by_kind(entries: Iterable[FileInfo]) -> list[list[FileInfo]]:
    """Each group is one log, in the order of its parts."""

    def order(entry: FileInfo) -> tuple[list[int], str]:
        text = entry.name if re.fullmatch(EVENTS, entry.name) else entry.location.path
        return [int(digits) for digits in re.findall(r"\d+", text)], entry.location.path

    ordered = sorted({entry.location: entry for entry in entries}.values(), key=order)
    groups = ([e for e in ordered if kind_of(e.name) == kind] for kind in range(len(KINDS)))
    return [*filter(None, (*groups, [e for e in ordered if kind_of(e.name) is None]))]


def _parse(source: str, lines: Iterator[str], options: LogOptions, growing: bool) -> Table:
    """Its first lines tell the format."""
    head = list(islice(lines, 500))
    start, lines = "".join(head).lstrip(), chain(head, lines)
    clocks = [plain_name(name or "") or "-" for name in (options.step_column, options.epoch_column)]
    if re.match(r"\[\s*[{\]]|\{\s*\n", start) or '"log_history"' in start:
        return trainer_state.read(source, json.loads("".join(lines)), options.columns)
    if re.search(r'(^|\| )\{\s*"', start, re.MULTILINE):
        return json_lines.read(source, lines, options.columns)
    whole = takewhile(lambda line: line.endswith("\n"), lines) if growing else lines
    return delimited.read(source, whole, options.columns, clocks)


def read_table(location: Location, options: LogOptions, growing: bool = False) -> Table:
    """With `growing`, a last line that has no end yet is left for the next time."""
    try:
        with location.open() as file:
            start = file.read(64)
            if re.fullmatch(EVENTS, location.name) or EVENTS_MARK in start:
                return events.read(location)
            file.seek(0)
            text = io.TextIOWrapper(file, json.detect_encoding(start), errors="replace")
            return _parse(str(location), text, options, growing)
    except (OSError, ValueError, RecursionError, CheckpointError) as error:
        raise MetricsError(
            f"{location} cannot be read as metrics: {cause(getattr(error, 'message', error))}.",
            "give a trainer_state.json, JSON Lines, a TensorBoard file, or a CSV file "
            "with an epoch or step column.",
        ) from None

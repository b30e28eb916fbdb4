"""Where trainers leave their logs, and the reader for each."""

import io
import json
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import chain, takewhile

from specstop.errors import CheckpointError, MetricsError
from specstop.records import delimited, events, json_lines, trainer_state
from specstop.records.table import Table
from specstop.runs.storage import FileInfo, Location, cause

STATE = "trainer_state.json"
EVENTS = r".*\.tfevents\..*"
KINDS = (  # the first that has a column supplies it
    r"metrics\.csv",
    r"trainer_state\.json",
    r"(trainer_log|train(ing)?(_log)?|log(ging)?|metrics|history)\.jsonl",
    r"(summary|log|train(ing)?_log|history)\.csv",
    EVENTS,
    r"wandb_export.*\.csv",
)
LOG_FOLDERS = re.compile(r"logs?|runs|tensorboard|tb(_logs)?|lightning_logs|csv_logs", re.I)
BENEATH = 3


def listing(folder: Location) -> list[FileInfo]:
    with suppress(OSError):
        return folder.entries()
    return []


def kind_of(name: str) -> int | None:
    return next((i for i, kind in enumerate(KINDS) if re.fullmatch(kind, name, re.I)), None)


def is_trainers_log(location: Location) -> bool:
    return (
        bool(re.fullmatch(rf".*\.(csv|tsv|jsonl?|log)|{EVENTS}", location.name, re.I))
        and not location.name.endswith(".index.json")
        and location.is_file()
    )


def logs_in(folder: Location, everywhere: bool = False, depth: int = BENEATH) -> list[FileInfo]:
    """The logs in a folder and beneath its `logs` or `runs`; or beneath any that it has."""
    found = []
    for entry in listing(folder):
        if not entry.is_dir and kind_of(entry.name) is not None:
            found.append(entry)
        elif entry.is_dir and depth and (everywhere or LOG_FOLDERS.fullmatch(entry.name)):
            found += logs_in(entry.location, True, depth - 1)
    return found


def by_kind(entries: Iterable[FileInfo]) -> list[list[FileInfo]]:
    """Each group is one log, in the order of its parts."""

    def order(entry: FileInfo) -> tuple[list[int], str]:
        text = entry.name if re.fullmatch(EVENTS, entry.name) else entry.location.path
        return [int(digits) for digits in re.findall(r"\d+", text)], entry.location.path

    ordered = sorted({entry.location: entry for entry in entries}.values(), key=order)
    groups = ([e for e in ordered if kind_of(e.name) == kind] for kind in range(len(KINDS)))
    return [group for group in groups if group]


def read_table(location: Location, named: Sequence[str] = (), growing: bool = False) -> Table:
    """With `growing`, a last line that has no end yet is left for the next time."""
    source = str(location)
    try:
        with location.open() as file:
            if re.fullmatch(EVENTS, location.name):
                return events.read(location)
            encoding = json.detect_encoding(file.read(4))
            file.seek(0)
            text = io.TextIOWrapper(file, encoding, errors="replace")
            head = text.readlines(2**16)
            lines = chain(head, text)
            start = "".join(head).lstrip()
            if re.match(r"\[\s*[{\]]|\{\s*\n", start) or '"log_history"' in start:
                return trainer_state.read(source, json.loads(start + text.read()))
            if location.name.endswith(".log") or re.search(r'(^|\| )\{\s*"', start, re.MULTILINE):
                return json_lines.read(source, lines)
            whole = takewhile(lambda line: line.endswith("\n"), lines) if growing else lines
            return delimited.read(source, whole, named)
    except (OSError, ValueError, RecursionError, CheckpointError) as error:
        raise MetricsError(
            f"{location} cannot be read as metrics: {cause(getattr(error, 'message', error))}.",
            "give --metrics a trainer_state.json, JSON Lines, a TensorBoard file, or a CSV file "
            "with an epoch or step column.",
        ) from None

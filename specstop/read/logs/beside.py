"""Which logs go with a run's checkpoints, with a spectrum log, or with neither."""

from contextlib import suppress
from functools import lru_cache

from specstop.errors import SpecstopError
from specstop.read.checkpoints.listing import Listing
from specstop.read.checkpoints.numbering import from_name
from specstop.read.logs.files import STATE, by_kind, entries_of, is_trainers_log, logs_in
from specstop.read.storage import FileInfo, Location
from specstop.run import restarts
from specstop.run.run import Run


def beside_run(listing: Listing, run: Run, growing: bool, restarted: bool) -> list[list[FileInfo]]:
    groups = by_kind(_around(listing, run, growing, restarted))
    return [
        g
        for g in groups
        if not (growing and restarts.predates_job(max(part.modified for part in g), run.saves))
    ]


def _around(listing: Listing, run: Run, growing: bool, restarted: bool) -> list[FileInfo]:
    """The logs in the run, in the folder around it, and in its last checkpoint."""
    found = []
    for folder in (*listing.earlier, listing.folder):
        inner = "checkpoint" in folder.absolute().name.split("_")[0] or folder != listing.root
        found += logs_in(folder) or (logs_in(folder.parent) if inner else [])
    if not (last := next((save.reading for save in run.checked[::-1] if save.finite), None)):
        return found
    own = (
        [e for e in entries_of(listing.root / last.path) if e.name == STATE]
        if last.path != "."
        else []
    )
    if len(listing.candidates) == 1 and own:
        return own
    if growing or (own and restarted):
        found = [
            e for e in found if e.name != STATE or not restarts.predates_save(e.modified, last)
        ]
    states = [entry for entry in found if entry.name == STATE]
    if own and states and _continues(own[0], states[-1]):
        own = []
    return [entry for entry in found if entry.name != STATE] + (own or states[-1:])


def beside_log(log: Location) -> list[list[FileInfo]]:
    """NAME.csv beside NAME.jsonl, or else whatever logs lie there."""
    stem = log.name.rpartition(".")[0]
    named = [
        entry for entry in entries_of(log.parent) if entry.name in (f"{stem}.csv", f"{stem}.json")
    ]
    return (
        [named] if named else by_kind(e for e in logs_in(log.parent, depth=0) if e.name != log.name)
    )


def without_weights(location: Location) -> list[list[FileInfo]]:
    """The logs of a run that has no checkpoint to go by."""
    if is_trainers_log(location):
        return [[location.stat()]]
    found = logs_in(location)
    saves = [(from_name(e.name, True).step, e) for e in entries_of(location) if e.is_dir]
    for _, folder in sorted(((s, e) for s, e in saves if s is not None), key=lambda pair: -pair[0]):
        found += [] if any(e.name == STATE for e in found) else logs_in(folder.location)
    if not found and len(by_folder := {e.location.parent for e in logs_in(location, True, 2)}) == 1:
        found = logs_in(by_folder.pop())
    return by_kind(found)


@lru_cache(maxsize=4)
def _continues(early: FileInfo, late: FileInfo) -> bool:
    """Whether the log in one trainer_state.json is the start of that in another."""
    with suppress(SpecstopError):
        first, second = (state.location.read_json().get("log_history") for state in (early, late))
        return not first or repr(first) == repr((second or [])[: len(first)])
    return False

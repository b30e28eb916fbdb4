"""The spectrum log: an append-only JSON Lines file of readings. docs/log.md gives the format."""

import json
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from typing import IO, Any

import numpy as np

from specstop.checkpoints.positions import Stamp, arrange
from specstop.checkpoints.reading import FAILURE, Reading
from specstop.checkpoints.selection import MatrixInfo, Target
from specstop.checkpoints.storage import URL, Location, PathLike, cause, locate
from specstop.errors import CheckpointError, LogError

FORMAT = "specstop-log"
VERSION = 1
LINE_START = b'{"format":"specstop-log"'
BOM = b"\xef\xbb\xbf"


@dataclass(frozen=True)
class Line:
    """A reading with how it was asked for. `dropped` withdraws the earlier one of its slot."""

    reading: Reading
    options: str = ""
    default: bool = False  # it is the model's default matrix
    dropped: bool = False


@dataclass
class Log:
    """The latest line for each slot."""

    lines: dict[tuple[Any, ...], Line] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    def add(self, line: Line) -> None:
        slot = (line.options, *line.reading.slot)
        if not line.dropped:  # whatever failed for this file before is settled
            self.lines.pop((*slot[:-1], FAILURE), None)
        self.lines.pop(slot, None)  # so that the order is that of the latest lines
        self.lines[slot] = line


def is_log(location: Location) -> bool:
    if location.name.lower().endswith((".jsonl", ".ndjson")):
        return True
    if not location.is_file():
        return False
    try:
        with location.open() as file:
            return FORMAT.encode() in file.read(40)
    except OSError:
        return False


def read_log(location: Location) -> Log:
    try:
        with location.open() as file:
            rows = (file.read().removeprefix(BOM) + b" ").splitlines()  # the last one is unended
    except OSError as error:
        raise LogError(f"{location} cannot be read: {cause(error)}.", "check the path.") from None
    log, damaged = Log(), []
    for number, row in enumerate(rows, 1):
        try:
            if row.strip():
                log.add(decode(json.loads(row), location))
        except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError):
            if number < len(rows) or not _is_torn(row):
                damaged.append(number)
    if damaged and not log.lines:
        raise LogError(
            f"{location} is not a spectrum log.", "give a log that specstop wrote, or a new file."
        )
    if damaged:
        lines = ", ".join(map(str, damaged[:5]))
        log.warnings.append(f"{location} has damaged lines, which were passed over: {lines}.")
    return log


def _is_torn(row: bytes) -> bool:
    """Whether an unreadable last row is what an interrupted write leaves."""
    return LINE_START.startswith(row.rstrip(b"\0 ")[: len(LINE_START)])


def encode(line: Line) -> dict[str, Any]:
    reading, target = line.reading, line.reading.target
    _, (place,), _ = arrange([reading.stamp])
    record: dict[str, Any] = {
        "format": FORMAT,
        "version": VERSION,
        "path": reading.path,
        "position": place.position,
        **asdict(reading.stamp),
        "numbered": reading.numbered,
        "matrix": {
            "name": target.name,
            "key": target.key,
            "part": target.part,
            "ambiguous": target.ambiguous,
        },
        "default": line.default,
        "options": line.options,
        "file": {"version": reading.version, "modified": reading.modified},
    }
    if reading.error:
        record |= {"skipped": reading.error.message, "hint": reading.error.hint}
    if line.dropped:
        return record | {"dropped": True}
    if reading.matrix is None or reading.eigenvalues is None:
        return record
    record["matrix"] |= asdict(reading.matrix) | {"name": target.name}
    return record | {"notes": reading.notes, "eigenvalues": reading.eigenvalues.tolist()}


def _typed(value: Any, *types: type | None) -> Any:
    if not any(value is None if kind is None else type(value) is kind for kind in types):
        raise TypeError("a field has the wrong type")
    if type(value) in (int, float) and not 0 <= value < 2**63:
        raise ValueError("a number is out of range")
    return value


def decode(record: dict[str, Any], source: object) -> Line:
    if record["format"] != FORMAT:
        raise ValueError("another format")
    if _typed(record["version"], int) > VERSION:
        raise LogError(
            f"{source} is a spectrum log of version {record['version']}, newer than the "
            f"version {VERSION} that this specstop reads.",
            "upgrade specstop.",
        )
    about = record["matrix"]
    shape = tuple(_typed(size, int) for size in about.get("shape", ()))
    name, key = _typed(about["name"], str, None), _typed(about["key"], str)
    target = Target(key, _typed(about["part"], str), name, shape, bool(about["ambiguous"]))
    matrix = values = error = None
    if "eigenvalues" in record:
        values = np.array(record["eigenvalues"], dtype=np.float64)
        valid = len(shape) == 2 and values.shape == (min(shape),) and np.isfinite(values).all()
        if not (valid and values.size and (np.diff(values, prepend=0.0) >= 0).all()):
            raise ValueError("these are not the eigenvalues of that shape")
        cut, assumed = _typed(about["slice"], str, None), _typed(about["assumed"], str, None)
        matrix = MatrixInfo(target.label, key, shape, cut, assumed, _typed(about["dtype"], str))
    elif "skipped" in record or not record["dropped"]:
        error = CheckpointError(_typed(record["skipped"], str), _typed(record["hint"], str, None))
    stamp = Stamp(
        _typed(record["epoch"], int, float, None),
        _typed(record["step"], int, None),
        _typed(record["number"], int, None),
        bool(record["from_zero"]),
        bool(record["by_step"]),
    )
    reading = Reading(
        _typed(record["path"], str),
        stamp,
        target,
        matrix,
        values,
        error,
        numbered=bool(record["numbered"]),
        version=_typed(record["file"]["version"], str),
        modified=float(record["file"]["modified"]),
        notes=tuple(_typed(note, str) for note in record.get("notes", ())),
    )
    return Line(reading, _typed(record["options"], str), record["default"], "dropped" in record)


class LogWriter:
    """Reads what a log holds, checks that it can be written, and then appends."""

    def __init__(self, path: PathLike) -> None:
        self.location = locate(path)
        if URL.match(self.location.path):
            raise LogError(f"--log {self.location} is a URL.", "give a local file.")
        self.log = read_log(self.location) if self.location.is_file() else Log()
        with self._appending():
            pass

    def append(self, lines: Iterable[Line]) -> None:
        rows = [json.dumps(encode(line), separators=(",", ":")) + "\n" for line in lines]
        if rows:
            with self._appending() as file:
                _mend_end(file)
                file.write("".join(rows).encode())

    @contextmanager
    def _appending(self) -> Iterator[IO[bytes]]:
        try:
            with open(self.location.path, "a+b") as file:
                _lock(file)
                yield file
        except OSError as error:
            raise LogError(
                f"the log {self.location} cannot be written: {cause(error)}.",
                "give --log a file in a folder that you can write to.",
            ) from None


def _lock(file: IO[bytes]) -> None:
    """Keep two writers from mending each other's unfinished line, where locks exist."""
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(file, fcntl.LOCK_EX)
        except OSError:  # some network file systems have none
            return


def _mend_end(file: IO[bytes]) -> None:
    """Cut off a torn last line, or end a whole one that lacks its newline."""
    end = file.seek(0, os.SEEK_END)
    file.seek(max(0, end - 1))
    if file.read(1) in (b"", b"\n"):
        return
    file.seek(0)
    row = file.read().splitlines(keepends=True)[-1]
    try:
        json.loads(row)
    except (ValueError, RecursionError):
        if _is_torn(row):
            file.truncate(end - len(row))
            return
    file.write(b"\n")

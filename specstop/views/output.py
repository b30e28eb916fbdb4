"""Write a file whole or not at all."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from specstop.errors import OutputError
from specstop.options import PathLike
from specstop.read.storage import cause

FIGURES = (".png", ".svg", ".pdf")
PAGES = (".html", ".htm")


def check_output(path: PathLike, suffixes: tuple[str, ...]) -> None:
    """Fail now, rather than after the work."""
    if Path(path).suffix.lower() not in suffixes:
        raise OutputError(
            f"{path} does not end in a suffix that specstop writes here.",
            f"end the name in {' or '.join(suffixes)}.",
        )
    with _draft(path) as (draft, target):
        if target.is_dir():
            raise OSError("it is a folder")
        if target.exists() and not os.access(target, os.W_OK):
            raise OSError("it is read-only")
        draft.touch()


def write_output(path: PathLike, data: bytes) -> None:
    with _draft(path) as (draft, target):
        draft.write_bytes(data)
        draft.replace(target)


@contextmanager
def _draft(path: PathLike) -> Iterator[tuple[Path, Path]]:
    target = Path(os.path.realpath(os.path.expanduser(path)))
    draft = target.with_name(f".specstop-{secrets.token_hex(4)}.tmp")
    try:
        yield draft, target
    except OSError as error:
        raise OutputError(
            f"{path} cannot be written: {cause(error)}.",
            "give a file in a folder that exists, has room, and that you can write to.",
        ) from None
    finally:
        if os.path.exists(draft):
            draft.unlink()

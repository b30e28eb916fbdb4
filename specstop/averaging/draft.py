"""An output that appears whole or not at all, and never in place of anything."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import IO

from specstop.atomic import draft_of
from specstop.errors import OutputError
from specstop.read.storage import URL, cause


def check_free(output: str) -> None:
    if URL.match(output):
        raise OutputError(f"{output} is a URL.", "write the mean to a local path, and upload it.")
    empty = os.path.isdir(output) and not os.path.islink(output) and not os.listdir(output)
    if os.path.lexists(output) and not empty:
        raise OutputError(f"{output} exists, and is never overwritten.", "give a new path.")


class Draft:
    """Where the system allows, its files have no name yet, so that even a kill leaves nothing."""

    def __init__(self, output: Path, stack: ExitStack) -> None:
        self._output, self._stack = output, stack
        self._files: dict[str, IO[bytes]] = {}

    @cached_property
    def _folder(self) -> Path:
        return self._stack.enter_context(draft_of(self._output))

    def create(self, name: str) -> IO[bytes]:
        try:
            os.stat("/proc/self/fd")
            file = os.fdopen(os.open(self._output.parent, os.O_TMPFILE | os.O_WRONLY, 0o666), "wb")
        except (AttributeError, OSError):
            file = self._place(name).open("wb")
        self._files[name] = self._stack.enter_context(file)
        return file

    def _place(self, name: str) -> Path:
        (self._folder / name).parent.mkdir(parents=True, exist_ok=True)
        return self._folder / name

    def publish(self, lone: str | None) -> None:
        """As a folder, or as the one file named `lone`."""
        for file in self._files.values():
            file.flush()
        for name, file in self._files.items():
            if isinstance(file.name, int):  # a folder's descriptor makes `link` follow the link
                path = f"/proc/self/fd/{file.name}"
                os.link(path, self._place(name), src_dir_fd=file.name, follow_symlinks=True)
            file.close()
        check_free(str(self._output))
        with suppress(FileNotFoundError):
            self._output.rmdir()
        (self._folder / (lone or "")).rename(self._output)


@contextmanager
def drafting(output: str) -> Iterator[Draft]:
    check_free(output)
    try:
        with ExitStack() as stack:
            target = Path(os.path.abspath(output))
            target.parent.mkdir(parents=True, exist_ok=True)
            yield Draft(target, stack)
    except OSError as error:
        raise OutputError(
            f"{output} cannot be written: {cause(error)}. Nothing of it is left.",
            "give a path in a folder that has room, and that you can write to.",
        ) from None

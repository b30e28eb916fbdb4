"""An output that appears whole or not at all, and never in place of anything."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import IO

from specstop.atomic import draft_of
from specstop.errors import OutputError
from specstop.execution.resources import open_files_allowed
from specstop.read.storage import URL, cause, remedy


def check_free(output: str) -> None:
    if URL.match(output):
        raise OutputError(f"{output} is a URL.", "write the mean to a local path, and upload it.")
    if os.path.lexists(output) and not (os.path.isdir(output) and not os.listdir(output)):
        raise OutputError(f"{output} exists, and is never overwritten.", "give a new path.")


class Draft:
    """Where the system allows, its files have no name yet, so that even a kill leaves nothing.

    An empty folder that is there already is filled, and so keeps its mode and its owner.
    """

    def __init__(self, output: Path, stack: ExitStack) -> None:
        self._output, self._stack, self._fills = output, stack, output.is_dir()
        self._near = output if self._fills else output.parent
        self._nameless: dict[str, IO[bytes]] = {}

    @cached_property
    def _folder(self) -> Path:
        return self._stack.enter_context(draft_of(self._near / "mean"))

    @contextmanager
    def create(self, name: str) -> Iterator[IO[bytes]]:
        if file := self._without_name():
            self._nameless[name] = self._stack.enter_context(file)
            yield file
            file.flush()
        else:
            with self._place(name).open("wb") as file:
                yield file

    def _without_name(self) -> IO[bytes] | None:
        """Such a file lasts only while it is open, so there cannot be many."""
        if len(self._nameless) >= open_files_allowed() or not os.path.isdir("/proc/self/fd"):
            return None
        try:
            return os.fdopen(os.open(self._near, os.O_TMPFILE | os.O_WRONLY, 0o666), "wb")
        except (AttributeError, OSError):
            return None

    def _place(self, name: str) -> Path:
        (self._folder / name).parent.mkdir(parents=True, exist_ok=True)
        return self._folder / name

    def publish(self, lone: str | None) -> None:
        """As a folder, or as the one file named `lone`."""
        for name, file in self._nameless.items():
            # With a folder's descriptor, `link` follows the link.
            path, own = f"/proc/self/fd/{file.fileno()}", file.fileno()
            os.link(path, self._place(name), src_dir_fd=own, follow_symlinks=True)
        if not self._fills:
            check_free(str(self._output))
            (self._folder / (lone or "")).rename(self._output)
            return
        for entry in sorted(self._folder.iterdir()):
            check_free(str(self._output / entry.name))
            entry.rename(self._output / entry.name)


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
            remedy(error) or "give a path in a folder that has room, and that you can write to.",
        ) from None

"""Write a file or a folder whole, or not at all."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory


@contextmanager
def draft_of(target: Path) -> Iterator[Path]:
    """A new path in a hidden folder beside `target`. What is there at the end is removed."""
    with TemporaryDirectory(".tmp", ".specstop-", target.parent) as folder:
        yield Path(folder, target.name)


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """A path to write to. If the block ends well, what it wrote takes the place of `target`."""
    with draft_of(target) as draft:
        yield draft
        if draft.is_dir():
            remove(target)
        draft.replace(target)


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)

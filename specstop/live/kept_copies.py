"""The checkpoints that a trainer has saved, and copies of those that may yet be recommended."""

import os
import shutil
from collections.abc import Collection
from pathlib import Path

from specstop.runs.discovery import KEPT


class KeptCopies:
    """A copy is made of hard links where it can be, so it takes no room until rotation."""

    def __init__(self) -> None:
        self.saves: dict[str, float] = {}  # each path that the trainer wrote, and its time

    def existing(self) -> dict[str, float]:
        """Where each can be found now."""
        found = {}
        for path, time in self.saves.items():
            if there := next(filter(os.path.exists, (path, str(_copy_of(path)))), None):
                found[there] = time
        return found

    def protect(self, wanted: Collection[float]) -> None:
        """Have a copy of the checkpoints at these times, and of no other."""
        for path, time in list(self.saves.items()):
            copy = _copy_of(path)
            if time in wanted and os.path.exists(path) and not copy.exists():
                _duplicate(Path(path), copy)
            elif time not in wanted:
                _remove(copy)
                if not os.path.exists(path):
                    del self.saves[path]

    def saved(self, path: str, time: float) -> None:
        """A later save by the same name, or after a restart, replaces what we had."""
        for other in [p for p, t in self.saves.items() if p == path or t > time]:
            _remove(_copy_of(other))
            del self.saves[other]
        self.saves[path] = time

    def release(self, keep: str | None) -> None:
        """At the end, leave only the copy that is recommended."""
        for path in self.saves:
            if (copy := _copy_of(path)).exists() and str(copy) != keep:
                _remove(copy)


def _copy_of(path: str) -> Path:
    return Path(path).parent / KEPT / Path(path).name


def _duplicate(source: Path, copy: Path) -> None:
    def link(original: str | Path, new: str | Path) -> None:
        try:
            os.link(original, new)
        except OSError:
            shutil.copy2(original, new)

    draft = copy.with_name(f".{copy.name}")
    _remove(draft)
    copy.parent.mkdir(exist_ok=True)
    if source.is_dir():
        shutil.copytree(source, draft, copy_function=link)
    else:
        link(source, draft)
    draft.rename(copy)


def _remove(copy: Path) -> None:
    if copy.is_dir():
        shutil.rmtree(copy)
    else:
        copy.unlink(missing_ok=True)
    if copy.parent.is_dir() and not any(copy.parent.iterdir()):
        copy.parent.rmdir()

"""Finds the checkpoints that Lightning has written.

No hook follows a save, and none at all is called under `save_weights_only`. So each hook that
follows a chance to save looks for a file that is new or rewritten.
"""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from specstop.read.logs import lightning_state
from specstop.read.storage import Location

Moment = tuple[float, str]  # a time, and a checkpoint's name for it


class SaveFinder:
    def __init__(self, trainer: Any) -> None:
        self._files = _versions(_named(trainer))
        self._awaited: list[str] = []  # named by a ModelCheckpoint, and perhaps not written yet
        self._moments: dict[int, Moment] = {}  # of each step at which one was asked to save

    def new(self, trainer: Any, now: Moment, wait: bool) -> list[tuple[Path, Moment]]:
        """One file for each moment that has been saved since the last call, in order."""
        if any(saver._last_global_step_saved == trainer.global_step for saver in savers(trainer)):
            self._moments[trainer.global_step] = now
        if wait:
            wait_for_saves(trainer)
        paths, late = [*self._awaited, *_named(trainer)], _writer(trainer)
        before, self._files = self._files, _versions(paths)
        self._awaited = [p for p in dict.fromkeys(paths) if late and p not in self._files]
        found: dict[Moment, Path] = {}
        for path in (path for path, seen in self._files.items() if before.get(path) != seen):
            # A file that is written in the background may be of an earlier step than the present.
            step = lightning_state.read(Location(path)).step if late else None
            if moment := self._moments.get(step or 0) if late else now:
                found.setdefault(moment, Path(path))
        return [(found[moment], moment) for moment in sorted(found)]


def savers(trainer: Any) -> list[Any]:
    return [saver for saver in trainer.checkpoint_callbacks if hasattr(saver, "best_k_models")]


def wait_for_saves(trainer: Any) -> None:
    if writer := _writer(trainer):
        writer.submit(int).result()  # it has one thread, so this comes after every save


def _writer(trainer: Any) -> Any:
    """The executor of an AsyncCheckpointIO."""
    return getattr(trainer.strategy.checkpoint_io, "_executor", None)


def _named(trainer: Any) -> list[str]:
    """The files that each ModelCheckpoint may have just written, with last.ckpt at the end."""
    own = savers(trainer)
    paths = [path for saver in own for path in (*saver.best_k_models, saver.best_model_path)]
    return [path for path in (*paths, *(saver.last_model_path for saver in own)) if path]


def _versions(paths: Iterable[str]) -> dict[str, tuple[int, int, int]]:
    found = {}
    for path in paths:
        with suppress(OSError):
            stat = os.stat(path)
            found[path] = stat.st_ino, stat.st_size, stat.st_mtime_ns
    return found

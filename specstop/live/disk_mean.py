"""The running mean of a job's saved checkpoints, in the job's own folder."""

import secrets
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from specstop.atomic import remove
from specstop.averaging.plan import ADAPTER_CONFIG, Input, Recipe
from specstop.averaging.write import write_mean
from specstop.commands.average import AverageResult, mean_result, record_of
from specstop.live.kept_copies import duplicate
from specstop.live.running_mean import Part, RunningMean
from specstop.options import ReadOptions
from specstop.read.checkpoints.discovery import one_checkpoint
from specstop.read.checkpoints.kept import MEANS
from specstop.read.storage import Location
from specstop.rules.replay import Replay
from specstop.run.run import Save


class Written(NamedTuple):
    file: str  # in the folder of the means
    checkpoints: tuple[str, ...]


class DiskMean(RunningMean[Written]):
    def __init__(self, job: Path) -> None:
        super().__init__()
        self._folder = job / MEANS

    def state(self) -> list[Any]:
        return [(part.times, *part.weights) for part in self.parts]

    def take_over(self, job: Path, state: list[Any], until: float) -> None:
        """Link an earlier start's parts, as far as they reach no later than `until`."""
        for times, file, names in state:
            if times[-1] <= until and (source := job / MEANS / Path(file).name).exists():
                duplicate(source, self._folder / source.name, link=True)
                self.parts.append(Part(tuple(times), Written(source.name, tuple(names))))

    def add(self, checkpoint: Path, name: str, time: float, replay: Replay) -> None:
        if time in self._times or not self._make_room(time, replay):
            return
        file = self._write([_input(checkpoint)], wide=False)
        self.parts.append(Part((time,), Written(file, (name,))))

    def _merged(self, earlier: Part[Written], later: Part[Written]) -> Part[Written]:
        if (self._folder / later.weights.file / ADAPTER_CONFIG).exists():
            return earlier  # two adapters joined are as large as both
        file = self._write([self._part(earlier), self._part(later)], wide=True)
        names = earlier.weights.checkpoints + later.weights.checkpoints
        return Part(earlier.times + later.times, Written(file, names))

    def _part(self, part: Part[Written]) -> Input:
        return _input(self._folder / part.weights.file, len(part.times))

    def _write(self, inputs: list[Input], wide: bool) -> str:
        name = f"part-{secrets.token_hex(4)}{_suffix(inputs[-1])}"
        write_mean(
            Recipe(inputs, ReadOptions(), {}, wide=wide, related=True), str(self._folder / name)
        )
        return name

    def tidy(self) -> None:
        """Remove the parts that have been merged or dropped."""
        for path in self._folder.glob("part-*"):
            if all(part.weights.file != path.name for part in self.parts):
                remove(path)

    def finish(self, run: str, replay: Replay) -> AverageResult | None:
        if not self.parts:
            return None
        span, parts = self.chosen(replay)
        like = self._part(self.parts[-1])
        saves = [
            Save(*pair) for p in parts for pair in zip(p.times, p.weights.checkpoints, strict=True)
        ]
        output = str(self._folder / f"mean{_suffix(like)}")
        result = mean_result(replace(replay.timeline.run, name=run), span, saves, output)
        recipe = Recipe(
            [*map(self._part, parts)], ReadOptions(), record_of(result), like, related=True
        )
        return replace(result, warnings=tuple(write_mean(recipe, output).notes))


def _input(path: Path, count: int = 1) -> Input:
    return Input(str(path), one_checkpoint(Location(str(path))), count)


def _suffix(checkpoint: Input) -> str:
    path = Path(checkpoint.path)
    return "" if path.is_dir() else path.suffix

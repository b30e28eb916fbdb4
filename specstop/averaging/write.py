"""Write the mean of some checkpoints, a piece at a time."""

import json
import re
import shutil
from collections import deque
from collections.abc import Generator, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from typing import IO, Any

import numpy as np

from specstop.averaging import adapters
from specstop.averaging.draft import drafting
from specstop.averaging.inputs import WeightFile, weight_files
from specstop.averaging.mean import Member, Piece, Planned, check_alike, plan_mean
from specstop.averaging.side_files import side_files
from specstop.errors import OutputError
from specstop.execution.resources import keep_heap_warm, usable_cores
from specstop.options import Progress, ReadOptions
from specstop.read.checkpoints.numbering import SUFFIX
from specstop.read.checkpoints.saved import MEAN_RECORD, SavedCheckpoint
from specstop.read.formats.safetensors import header_of
from specstop.read.formats.tensor import CODES, MEAN_MARK, SharedFiles
from specstop.read.formats.torch_write import write_torch
from specstop.read.storage import URL
from specstop.read.weights.loading import about, read_config, side_file

MOST_THREADS = 6  # memory grows with them, and the disk soon sets the pace
MOST_OPEN = 128  # files, over all threads
ADAPTER_CONFIG = "adapter_config.json"


@dataclass(frozen=True)
class Input:
    path: str  # as it is shown
    saved: SavedCheckpoint
    count: int = 1  # of checkpoints, if it is a mean itself


@dataclass(frozen=True)
class Recipe:
    inputs: Sequence[Input]
    read: ReadOptions
    record: Mapping[str, Any]  # what the output says that it was made from
    like: Input | None = None  # whose layout, types and side files it gets: by default the last's
    wide: bool = False  # write 16-bit floats as float32, for a mean that will be averaged again


def write_mean(
    recipe: Recipe, output: str | None, jobs: int | None = None, progress: Progress | None = None
) -> list[str]:
    """Returns what the user should know of the mean. With no output, it only checks the inputs."""
    threads = jobs or min(MOST_THREADS, usable_cores())
    with closing(SharedFiles(max(2, MOST_OPEN // threads))) as files:
        mean = _Mean(recipe, output or "", files)
        if output:
            keep_heap_warm()
            with closing(_computed(mean.pieces(), threads, progress)) as pieces:
                mean.write(output, pieces)
        return mean.notes


class _Mean:
    def __init__(self, recipe: Recipe, output: str, files: SharedFiles) -> None:
        self._recipe, like = recipe, recipe.like or recipe.inputs[-1]
        assert like.saved.weights
        suffix, own = _suffix(output), _suffix(like.saved.weights.name)
        flat, self._lone = suffix == ".safetensors", bool(suffix)

        def opened(each: Input) -> list[WeightFile]:
            with about(each.path):
                return weight_files(each.saved, recipe.read, files, flat)

        def member(each: Input) -> Member:
            tensors = {key: t for file in opened(each) for key, t in file.tensors.items()}
            return Member(each.path, tensors, each.count, bool(URL.match(each.path)))

        members, self._files = list(map(member, recipe.inputs)), opened(like)
        if suffix and not flat and (suffix != own or len(self._files) > 1):
            raise OutputError(
                f"{output} cannot be one {suffix} file, as {like.path} is not.",
                "give a folder, or a name that ends in .safetensors.",
            )
        check_alike(members)
        configs = [self._adapter_config(each) for each in recipe.inputs]
        joined = adapters.is_joined(members, configs)
        if joined and self._lone:
            raise OutputError(
                f"{output} would be an adapter without the configuration of its new rank.",
                "give a folder.",
            )
        self._config = adapters.joined_config(configs[-1], len(members)) if joined else None
        plan = adapters.plan_joined if joined else plan_mean
        self._plans = [
            {key: plan(members, key, self._dtype(file.tensors[key].dtype)) for key in _keys(file)}
            for file in self._files
        ]
        self._sides, others = side_files(like.saved, [file.name for file in self._files])
        self._in_folder = like.saved.weights.name != like.saved.name
        self.notes = [*self._files[0].notes, *self._remarks(members, [] if flat else others)]

    def _adapter_config(self, each: Input) -> dict[str, Any]:
        given = read_config(path) if (path := self._recipe.read.config) else {}
        with about(each.path):
            return given if "peft_type" in given else side_file(each.saved, ADAPTER_CONFIG)

    def _dtype(self, dtype: str) -> str:
        return "float32" if self._recipe.wide and dtype.endswith("float16") else dtype

    def _remarks(self, members: Sequence[Member], other_weights: list[str]) -> Iterator[str]:
        if len(members) > 1 and any(key.endswith("running_var") for key in members[-1].tensors):
            yield (
                "BatchNorm's running statistics are averaged, not recomputed. "
                "torch.optim.swa_utils.update_bn recomputes them from your data."
            )
        if self._config:
            rank = self._config.get("r") or self._config["lora_parameters"]["rank"]
            yield f"The adapter's rank is {rank}: an exact mean joins the {len(members)} adapters."
        if other_weights:
            yield f"Other weights in the checkpoint are left out: {', '.join(other_weights[:5])}."

    def pieces(self) -> list[Piece]:
        return [piece for plan in self._plans for each in plan.values() for piece in each.pieces]

    def write(self, output: str, pieces: Iterator[np.ndarray]) -> None:
        record = json.dumps(self._recipe.record, indent=2)
        with drafting(output) as draft:
            for file, plan in zip(self._files, self._plans, strict=True):
                _write_file(draft.create(self._name(file)), file, plan, pieces, record)
            if self._lone:
                draft.publish(self._name(self._files[0]))
                return
            texts = {MEAN_RECORD: record}
            if self._config:
                texts[ADAPTER_CONFIG] = json.dumps(self._config, indent=2)
            for name, text in texts.items():
                draft.create(name).write(f"{text}\n".encode())
            for name in self._sides.keys() - texts.keys():
                with self._sides[name].open() as source:
                    shutil.copyfileobj(source, draft.create(name))
            draft.publish(None)

    def _name(self, file: WeightFile) -> str:
        """A checkpoint that is one file has its step in its name, which the mean must not have."""
        if (self._in_folder or len(self._files) > 1) and file.name:
            return file.name
        if ADAPTER_CONFIG not in self._sides and not self._config:
            return "model" + _suffix(file.name)
        mlx = "adapters" in file.name
        return ("adapters" if mlx else "adapter_model") + _suffix(file.name)


def _suffix(name: str) -> str:
    found = SUFFIX.search(name)
    return f".{found[2].lower()}" if found else ""


def _keys(file: WeightFile) -> list[str]:
    """Tied tensors once. In safetensors the widest types come first, so that each is aligned."""
    if file.root is not None:
        return list({view: key for key, view in file.views.items()}.values())
    return sorted(file.tensors, key=lambda key: -int(CODES[file.tensors[key].dtype][1]))


def _write_file(
    out: IO[bytes],
    file: WeightFile,
    plan: Mapping[str, Planned],
    pieces: Iterator[np.ndarray],
    record: str,
) -> None:
    own = {key: (p.data for p in islice(pieces, len(each.pieces))) for key, each in plan.items()}
    if file.root is not None:
        tensors = {
            file.views[key]: (each.shape, each.dtype, own[key]) for key, each in plan.items()
        }
        write_torch(out, file.root, file.protocol, tensors, record)
        return
    metadata = {"format": "pt"} | file.metadata | {MEAN_MARK: re.sub(r"\n *", "", record)}
    out.write(header_of({key: each[:2] for key, each in plan.items()}, metadata))
    for data in own.values():
        out.writelines(data)


def _computed(
    pieces: list[Piece], threads: int, progress: Progress | None
) -> Generator[np.ndarray, None, None]:
    """The pieces in order. Threads work a little ahead of the writer, and no further."""
    with ThreadPoolExecutor(threads) as pool:
        waiting = map(pool.submit, pieces)
        ahead = deque(islice(waiting, 2 * threads))
        for done in range(1, len(pieces) + 1):
            piece = ahead.popleft().result()
            ahead.extend(islice(waiting, 1))
            if progress:
                progress(done, len(pieces))
            yield piece

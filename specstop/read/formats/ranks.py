"""Checkpoints that are a safetensors file for each rank, or a file for each pipeline stage."""

import math
import re
from collections import defaultdict
from collections.abc import Callable

import numpy as np

from specstop.errors import CheckpointError, MatrixError
from specstop.read.checkpoints.saved import PIPELINE_LAYER
from specstop.read.formats.safetensors import metadata, read_safetensors, saved_offsets
from specstop.read.formats.tensor import Contents, Files, Tensor, Window
from specstop.read.storage import Location
from specstop.spectral.spectrum import Floats, Shape

EVERY_RANK = "give the folder with every rank's file, or consolidate them into one."


def read_ranks(files_of_ranks: list[Location], files: Files) -> dict[str, Tensor]:
    """Each file's metadata says where its blocks lie. Nothing states the whole shape."""
    blocks: dict[str, dict[Shape, Tensor]] = defaultdict(dict)
    for location in files_of_ranks:
        offsets = saved_offsets(metadata(window := files.window(location)))
        for key, tensor in read_safetensors(window).items():
            blocks[key][offsets.get(key) or (0,) * len(tensor.shape)] = tensor
    if len(files_of_ranks) < 2:
        raise MatrixError("is one rank's part of a distributed checkpoint.", EVERY_RANK)
    return {key: _tiled(key, parts) for key, parts in blocks.items()}


def _tiled(key: str, parts: dict[Shape, Tensor]) -> Tensor:
    ends = (
        [at + size for at, size in zip(corner, t.shape, strict=True)] for corner, t in parts.items()
    )
    shape = tuple(map(max, zip(*ends, strict=True)))

    def read(rows: range, columns: range) -> Floats:
        if sum(math.prod(part.shape) for part in parts.values()) != math.prod(shape):
            raise CheckpointError(f"lacks some rank's part of {key!r}.", EVERY_RANK)
        whole = np.full(shape, np.nan)
        for (top, left), part in parts.items():
            whole[top : top + part.shape[0], left : left + part.shape[1]] = part.read_all()
        return whole[rows.start : rows.stop, columns.start : columns.stop]

    return Tensor(shape, next(iter(parts.values())).dtype, read)


def files_of_ranks(first: Location) -> list[Location]:
    names = (entry.name for entry in first.parent.entries())
    return [
        first.parent / name for name in names if re.fullmatch(r"shard-\d+-.*\.safetensors", name)
    ]


def read_pipeline(
    first: Location, files: Files, read: Callable[[Window], Contents]
) -> dict[str, Tensor]:
    """DeepSpeed numbers every stage of a pipeline, so the first attention may not be layer 0."""
    return {
        f"layers.{int(found[1])}.{key}": tensor
        for entry in first.parent.entries()
        if (found := PIPELINE_LAYER.fullmatch(entry.name))
        for key, tensor in read(files.window(entry.location)).tensors.items()
    }

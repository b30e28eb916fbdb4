"""Readers. Each lists a checkpoint's tensors and reads a block of one; none runs its code."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from specstop.errors import CheckpointError
from specstop.read.checkpoints.saved import (
    DISTRIBUTED_INDEX,
    PIPELINE_LAYER,
    RANK_FILE,
    SHARD,
    SHARD_INDEX,
)
from specstop.read.formats import nesting, ranks, sharded, torch_save
from specstop.read.formats.archive import Archive
from specstop.read.formats.npz import read_npz
from specstop.read.formats.safetensors import read_whole_safetensors
from specstop.read.formats.tensor import SAVE_AGAIN, Contents, Files, Tensor, Window, parsing
from specstop.read.storage import Location


def read_checkpoint(location: Location, files: Files, within: str | None = None) -> Contents:
    """The model in a file, a set of shards or a distributed checkpoint.

    A CheckpointError from here continues a sentence that starts with the checkpoint's path.
    """
    with parsing("a checkpoint"):
        if location.name == DISTRIBUTED_INDEX:
            return _flat(sharded.read_distributed(location, files, read_file), within)
        if RANK_FILE.match(location.name):
            return _flat(ranks.read_ranks(ranks.files_of_ranks(location), files), within)
        if PIPELINE_LAYER.fullmatch(location.name):
            return _flat(ranks.read_pipeline(location, files, read_file), within)
        if location.name.endswith(SHARD_INDEX) or SHARD.search(location.name):
            return _flat(
                sharded.read_shards(location, files, partial(read_file, is_shard=True)), within
            )
        return read_file(files.window(location), within)


def read_file(file: Window, within: str | None = None, is_shard: bool = False) -> Contents:
    """One file, whose format is told by its first bytes rather than its name."""
    start = file.read_at(0, min(file.size, 24))
    if not start:
        raise CheckpointError("is empty.", SAVE_AGAIN)
    if start.startswith(b"version https://git-lfs"):
        raise CheckpointError(
            "is a Git LFS pointer, not the weights.", "run `git lfs pull` in its repository."
        )
    if start[8:9] == b"{":
        with parsing("a safetensors file"):
            found = read_whole_safetensors(file, is_shard)
            return replace(_flat(found.tensors, within), is_mean=found.is_mean)
    if start.startswith(b"PK"):
        with parsing("a zip archive"):
            archive = Archive(file)
            if pickled := archive.pickle:
                return torch_save.read_zip(archive, pickled, within)
            return _flat(read_npz(archive), within)
    if start.startswith((b"\x80", b"L119547037")):  # the second is the magic in protocols 0 and 1
        with parsing("a torch.save file"):
            return torch_save.read_legacy(file, within)
    raise CheckpointError(
        "is damaged, or is not a safetensors, torch.save or .npz file.",
        "save the weights in one of those formats.",
    )


def _flat(tensors: Mapping[str, Tensor], within: str | None) -> Contents:
    chosen = nesting.select(tensors, within)
    if within and not chosen:
        raise nesting.no_such_part(within, tensors)
    return Contents(chosen)

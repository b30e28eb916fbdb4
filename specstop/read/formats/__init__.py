"""Readers. Each lists a checkpoint's tensors and reads a block of one; none runs its code."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from specstop.errors import CheckpointError
from specstop.read.checkpoints.numbering import EPOCH_KEYS, STEP_KEYS
from specstop.read.checkpoints.saved import (
    DISTRIBUTED_INDEX,
    ORBAX_INDEX,
    PIPELINE_LAYER,
    RANK_FILE,
    SHARD,
    SHARD_INDEX,
)
from specstop.read.checkpoints.unread import CONVERT, NOT_READ, unread_format
from specstop.read.formats import flax, keras, nesting, ranks, sharded, torch_save
from specstop.read.formats.archive import Archive
from specstop.read.formats.npz import read_npz
from specstop.read.formats.orbax import read_orbax
from specstop.read.formats.safetensors import read_whole_safetensors
from specstop.read.formats.tensor import SAVE_AGAIN, Contents, Files, Tensor, Window, parsing
from specstop.read.storage import Location

FLAX, KERAS = "a Flax msgpack file", "a Keras file"


def read_checkpoint(location: Location, files: Files, within: str | None = None) -> Contents:
    """The model in a file, a set of shards or a distributed checkpoint.

    A CheckpointError from here continues a sentence that starts with the checkpoint's path.
    """
    with parsing("a checkpoint"):
        if location.name == DISTRIBUTED_INDEX:
            tensors = sharded.read_distributed(location, files, read_file)
            return _flat(tensors, within, "a distributed checkpoint")
        if location.name == ORBAX_INDEX:
            return _tree(read_orbax(location), within, "an Orbax checkpoint")
        if RANK_FILE.match(location.name):
            return _flat(
                ranks.read_ranks(ranks.files_of_ranks(location), files),
                within,
                "a distributed checkpoint",
            )
        if PIPELINE_LAYER.fullmatch(location.name):
            return _flat(ranks.read_pipeline(location, files, read_file), within)
        if location.name.endswith(SHARD_INDEX) or SHARD.search(location.name):
            tensors = sharded.read_shards(location, files, partial(read_file, is_shard=True))
            return _flat(tensors, within, FLAX if ".msgpack" in location.name else None)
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
            if keras.MEMBER in archive.names:
                return _flat(keras.read_keras(file), within, KERAS)
            return _flat(read_npz(archive), within, "an .npz file")
    if start.startswith(keras.HDF5):
        with parsing(KERAS):
            return _flat(keras.read_keras(file), within, KERAS)
    if flax.START.match(start):
        with parsing(FLAX):
            return _tree(flax.read_flax(file), within, FLAX)
    if start.startswith((b"\x80", b"L119547037")):  # the second is the magic in protocols 0 and 1
        with parsing("a torch.save file"):
            return torch_save.read_legacy(file, within)
    name = file.whole_of[1].name if file.whole_of else ""
    if kind := unread_format(name):
        raise CheckpointError(f"is {NOT_READ}: {kind}.", CONVERT)
    raise CheckpointError(f"is damaged, or is {NOT_READ}.", CONVERT)


def _flat(
    tensors: Mapping[str, Tensor], within: str | None, read_only: str | None = None
) -> Contents:
    chosen = nesting.select(tensors, within)
    if within and not chosen:
        raise nesting.no_such_part(within, tensors)
    return Contents(chosen, read_only=read_only)


def _tree(tensors: Mapping[str, Tensor], within: str | None, kind: str) -> Contents:
    """A JAX trainer's state, whose step is one of its arrays."""
    counts = {key: tensors[key] for key in (*EPOCH_KEYS, *STEP_KEYS) if key in tensors}
    numbers = {
        k: t.stored(0, 1).item()
        for k, t in counts.items()
        if t.stored and t.shape == () and t.dtype != "bfloat16"
    }
    return replace(_flat(tensors, within, kind), numbers=nesting.numbers(numbers))

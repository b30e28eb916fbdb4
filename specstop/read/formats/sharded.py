"""Checkpoints in several files: shards with or without an index, and torch's distributed format."""

import io
import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from specstop.errors import CheckpointError
from specstop.hints import say
from specstop.read.checkpoints.saved import SHARD
from specstop.read.formats.safetensors import read_safetensors
from specstop.read.formats.tensor import Contents, Files, Tensor, Window, sizes
from specstop.read.formats.unpickler import Pickled, attributes, mapping, unpickle
from specstop.read.storage import Location
from specstop.spectral.spectrum import Floats, Shape

ReadFile = Callable[[Window], Contents]


def shard_window(folder: Location, name: Any, files: Files) -> Window:
    """A file that an index names. Only the name is checked, so a link may lead anywhere."""
    if type(name) is not str:
        raise ValueError("a shard's name is not text")
    if re.match(r"[/\\]|\w+:", name) or ".." in re.split(r"[/\\]", name):
        raise CheckpointError(
            f"names the shard {name!r}, which leaves the checkpoint's folder.",
            "put the shards beside their index, and name them there by file name.",
        )
    try:
        return files.window(folder / name)
    except FileNotFoundError:
        raise CheckpointError(
            f"is missing its shard {name}.", "wait for the save to end, or copy every shard."
        ) from None


def shard_names(location: Location) -> tuple[list[str], dict[str, Any]]:
    """The shards of an index, or of a file like model-00001-of-00004.safetensors; each key's."""
    homes: dict[str, Any] = {}
    if shard := SHARD.search(location.name):
        digits, count = len(shard[1]), shard[2]
        first = 0 if int(shard[1]) == 0 else 1
        numbers = range(first, first + int(count))
        names = [SHARD.sub(f"{i:0{digits}}-of-{count}", location.name) for i in numbers]
    else:
        homes = location.read_json()["weight_map"]
        names = sorted(set(homes.values()))
    return names, homes


def read_shards(location: Location, files: Files, read: ReadFile) -> dict[str, Tensor]:
    names, homes = shard_names(location)
    tensors: dict[str, Tensor] = {}
    for name in names:
        window = shard_window(location.parent, name, files)
        try:
            found = read(window).tensors
        except CheckpointError as error:
            raise CheckpointError(
                say("has a shard, {}, that {}", name, error.message), error.hint
            ) from None
        tensors.update({key: t for key, t in found.items() if homes.get(key, name) == name})
    return tensors


def read_distributed(metadata: Location, files: Files, read: ReadFile) -> dict[str, Tensor]:
    """`torch.distributed.checkpoint`: each chunk of a tensor is a small file within a large one."""
    index = attributes(unpickle(io.BytesIO(files.window(metadata).read()))[0])
    shards: dict[str, Window] = {}
    in_safetensors: set[str] = set()
    chunks: dict[tuple[str, Shape], tuple[Window, bool]] = {}
    # The unpickler does not hash these keys; it keeps each one inside a stand-in.
    for stand_in, value in index["storage_data"].items():
        which, where = attributes(stand_in.args[0]), attributes(value)
        name, key = where["relative_path"], which["fqn"]
        if type(name) is not str or type(key) is not str:
            raise ValueError("a chunk has no name")
        if name not in shards:
            shards[name] = shard_window(metadata.parent, name, files)
            if shards[name].size > 9 and shards[name].read_at(8, 2) == b'{"':
                in_safetensors.add(name)
        window = shards[name]
        if name not in in_safetensors:  # those are each one file, in which a chunk goes by its key
            window = window.part(*sizes((where["offset"], where["length"])))
        if which.get("offset") is not None:
            chunks[key, _size(which["offset"])] = window, bool(where.get("transform_descriptors"))

    def tensor(key: str, entry: dict[Any, Any]) -> Tensor:
        shape = _size(entry["size"])

        def read_block(rows: range, columns: range) -> Floats:
            boxes = [attributes(chunk) for chunk in entry["chunks"]]
            parts = {_size(box["offsets"]): _size(box["sizes"]) for box in boxes}
            stored = sum(shard.size for shard in shards.values())
            if any(chunks[key, corner][1] for corner in parts):
                raise CheckpointError("compresses its chunks.", "save it without extensions.")
            if sum(map(math.prod, parts.values())) != math.prod(shape) or math.prod(shape) > stored:
                raise ValueError(f"the chunks of {key!r} do not add up to its shape")
            out = np.full((len(rows), len(columns)), np.nan)
            for (top, left), (height, width) in parts.items():
                down = range(max(top, rows.start), min(top + height, rows.stop))
                across = range(max(left, columns.start), min(left + width, columns.stop))
                if not down or not across:
                    continue
                window = chunks[key, (top, left)][0]
                (chunk,) = (
                    [read_safetensors(window)[key]]
                    if in_safetensors
                    else read(window).tensors.values()
                )
                if chunk.shape != (height, width):
                    raise ValueError(f"a chunk of {key!r} has the wrong shape")
                out[np.ix_(_shift(down, rows.start), _shift(across, columns.start))] = chunk.read(
                    _shift(down, top), _shift(across, left)
                )
            return out

        properties = entry["properties"]
        dtype = attributes(properties).get("dtype") or properties.state[0]
        return Tensor(shape, dtype.name, read_block)

    entries = (mapping(index["state_dict_metadata"]) or {}).items()
    return {
        key: tensor(key, attributes(entry))
        for key, entry in entries
        if type(key) is str and "chunks" in attributes(entry)
    }


def _size(value: Any) -> Shape:
    return sizes(value.args[0] if type(value) is Pickled else value)  # a torch.Size


def _shift(span: range, origin: int) -> range:
    return range(span.start - origin, span.stop - origin)

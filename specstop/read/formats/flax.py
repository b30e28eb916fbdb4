"""Flax's msgpack files: nested maps, in which an array is an extension of (shape, type, bytes).

The `msgpack` package cannot skip an array without reading it, so those are stepped over here.
"""

import math
import re
from collections.abc import Iterator
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

from specstop.read.formats.arrays import dense
from specstop.read.formats.tensor import (
    CODES,
    Tensor,
    Window,
    in_memory,
    library,
    sizes,
    unreadable,
)
from specstop.read.limits import NESTING, LimitError

START = re.compile(rb"([\x81-\x8f]|\xde..|\xdf....)[\xa1-\xbf\xd9]", re.DOTALL)  # a map, a key
MAPS = {*range(0x80, 0x90), 0xDE, 0xDF}
SIZED_EXTENSIONS = {0xC7: 1, 0xC8: 2, 0xC9: 4}  # the bytes that state the length
FIXED_EXTENSIONS = {0xD4: 1, 0xD5: 2, 0xD6: 4, 0xD7: 8, 0xD8: 16}  # the length
ARRAY_TYPES = (1, 3)  # an ndarray, and a NumPy scalar
CHUNKED = "__msgpack_chunked_array__"


def read_flax(file: Window) -> dict[str, Tensor]:
    return dict(_leaves(_node(file, 0, 0)[0], ""))


def _leaves(tree: dict[str, Any], prefix: str) -> Iterator[tuple[str, Tensor]]:
    for key, child in tree.items():
        if isinstance(child, dict):
            yield from _leaves(child, f"{prefix}{key}.")
        elif isinstance(child, Tensor):
            yield prefix + key, child
        elif type(child) is int:  # such as the step
            yield prefix + key, in_memory(np.array(child))


def _unpacker(file: Window, at: int) -> Any:
    msgpack = library("msgpack", "jax", "a Flax checkpoint")
    return msgpack.Unpacker(file.part(at, file.size - at), read_size=256, strict_map_key=False)


def _node(file: Window, at: int, depth: int) -> tuple[Any, int]:
    """The value that starts here, and where it ends."""
    if depth > NESTING:
        raise LimitError(f"nests its contents past the limit of {NESTING} levels.")
    mark = file.read_at(at, 1)[0]
    if mark in SIZED_EXTENSIONS or mark in FIXED_EXTENSIONS:
        head = file.read_at(at + 1, SIZED_EXTENSIONS.get(mark, 0) + 1)
        size = FIXED_EXTENSIONS.get(mark) or int.from_bytes(head[:-1])
        body = file.part(at := at + 1 + len(head), size)
        return _array(body) if head[-1] in ARRAY_TYPES else None, at + size
    unpacker = _unpacker(file, at)
    if mark not in MAPS:
        return unpacker.unpack(), at + unpacker.tell()
    count, children = unpacker.read_map_header(), {}
    at += unpacker.tell()
    for _ in range(count):
        key = (unpacker := _unpacker(file, at)).unpack()
        children[str(key)], at = _node(file, at + unpacker.tell(), depth + 1)
    return _joined(children) if CHUNKED in children else children, at


def _array(body: Window) -> Tensor:
    unpacker = _unpacker(body, 0)
    unpacker.read_array_header()
    shape, dtype = sizes(unpacker.unpack()), str(unpacker.unpack())
    if dtype not in CODES:
        return unreadable(shape, dtype)
    size = math.prod(shape) * int(CODES[dtype][1])
    if body.size - size - unpacker.tell() not in (2, 3, 5):  # the header of its bytes
        raise ValueError("an array's size does not fit its shape")
    return dense(body.part(body.size - size, size), shape, dtype)


def _joined(node: dict[str, Any]) -> Tensor:
    """Flax cuts an array of over 1 GiB into flat chunks."""
    shape, chunks = sizes(list(node["shape"].values())), list(node["chunks"].values())
    if (dtype := chunks[0].dtype) not in CODES:
        return unreadable(shape, dtype)
    windows = [chunk.raw() for chunk in chunks]
    *starts, size = accumulate((window.size for window in windows), initial=0)
    return dense(Window(partial(_across, windows, starts), 0, size), shape, dtype)


def _across(windows: list[Window], starts: list[int], at: int, size: int) -> bytes:
    spans = (
        np.clip([at - s, at + size - s], 0, w.size) for w, s in zip(windows, starts, strict=True)
    )
    return b"".join(
        window.read_at(int(first), int(end - first))
        for window, (first, end) in zip(windows, spans, strict=True)
        if end > first
    )

"""The safetensors format: eight bytes of length, a JSON header, then the data.

The `safetensors` package can neither fetch a byte range of a remote file nor write piece by piece.
"""

import json
import math
from collections.abc import Mapping
from functools import lru_cache

import numpy as np

from specstop.errors import MatrixError
from specstop.read.formats.tensor import (
    CODES,
    MEAN_MARK,
    Contents,
    LazyTensors,
    Strided,
    Tensor,
    Window,
    contiguous_strides,
    sizes,
)
from specstop.read.limits import check_index_size
from specstop.spectral.spectrum import Floats, Shape

DTYPES = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}
WRITTEN = {name: name[0].upper() + str(8 * int(code[1])) for name, code in CODES.items()}
WRITTEN |= {"bfloat16": "BF16", "bool": "BOOL"}
KINDS = {"F": "float", "I": "int", "U": "uint"}
CACHED_HEADER_BYTES = 2**20
RANK_MARK = "DCP_SHARDING_INFO"

Header = dict[str, tuple[Shape, str, int, int]]


def read_safetensors(file: Window) -> Mapping[str, Tensor]:
    return _tensors(file, _header_bytes(file))


def read_whole_safetensors(file: Window, is_shard: bool) -> Contents:
    """torch's writer marks a single process's files too, and names only those as shards."""
    header = _header_bytes(file)
    offsets = saved_offsets(file) if RANK_MARK.encode() in header else None
    if offsets is not None and (not is_shard or any(map(any, offsets.values()))):
        raise MatrixError(
            "is one rank's part of a distributed checkpoint.",
            "give the folder with every rank's file, under the names that they were saved with.",
        )
    return Contents(_tensors(file, header), is_mean=f'"{MEAN_MARK}"'.encode() in header)


def metadata(file: Window) -> dict[str, str]:
    return dict(json.loads(_header_bytes(file)).get("__metadata__") or {})


def header_of(tensors: Mapping[str, tuple[Shape, str]], about: Mapping[str, str]) -> bytes:
    """The start of a file whose data will follow in this order. Each has a shape and a type."""
    entries, end = dict[str, object](__metadata__=about), 0
    for key, (shape, dtype) in tensors.items():
        start, end = end, end + math.prod(shape) * int(CODES[dtype][1])
        entries[key] = {"dtype": WRITTEN[dtype], "shape": shape, "data_offsets": (start, end)}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def saved_offsets(file: Window) -> dict[str, Shape] | None:
    """Where each tensor lies in the whole, if the file says that it is one rank's part."""
    if RANK_MARK.encode() not in (header := _header_bytes(file)):
        return None
    places = json.loads(json.loads(header)["__metadata__"][RANK_MARK])
    return {key: sizes(place["saved_offsets"]) for key, place in places.items()}


def _header_bytes(file: Window) -> bytes:
    length = int.from_bytes(file.read_at(0, 8), "little")
    check_index_size(length, "a header")
    return file.read_at(8, length)


def _dtype(code: str) -> str:
    return DTYPES.get(code) or KINDS.get(code[0], code[0].lower()) + code[1:].lower()


def _tensors(file: Window, text: bytes) -> Mapping[str, Tensor]:
    length = len(text)
    header, size = (_header if length <= CACHED_HEADER_BYTES else _header.__wrapped__)(text)
    data = file.part(8 + length, size)

    def tensor(shape: Shape, dtype: str, start: int, end: int) -> Tensor:
        def read(rows: range, columns: range) -> Floats:
            return Strided(data.part(start, end - start), dtype, (shape[1], 1)).read(rows, columns)

        def stored(first: int, stop: int) -> np.ndarray:
            strided = Strided(data.part(start, end - start), dtype, contiguous_strides(shape))
            return strided.stored(shape, first, stop)

        return Tensor(shape, dtype, read, stored if dtype in CODES else None)

    return LazyTensors(header, lambda entry: tensor(*entry))


@lru_cache(maxsize=2)  # the checkpoints of one run have the same header
def _header(text: bytes) -> tuple[Header, int]:
    """Each tensor's entry, and the size of the data."""
    header: Header = {}
    for key, entry in json.loads(text).items():
        if key == "__metadata__":
            continue
        code, shape, (start, end) = (
            entry["dtype"],
            sizes(entry["shape"]),
            sizes(entry["data_offsets"]),
        )
        if code in DTYPES and end - start != math.prod(shape) * int(code[-2:]) // 8:
            raise ValueError(f"the size of {key!r} does not fit its shape")
        header[key] = shape, _dtype(code), start, end
    return header, max((end for *_, end in header.values()), default=0)

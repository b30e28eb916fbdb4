"""The safetensors format: eight bytes of length, a JSON header, then the data.

The `safetensors` package reads a local file's matrices. It can neither fetch a byte range, as of a
remote file or for a mean, nor write piece by piece, so those are done here.
"""

import json
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, lru_cache, partial
from importlib import import_module
from typing import Any, cast

import numpy as np
from safetensors import safe_open

from specstop.errors import MatrixError
from specstop.read.formats.tensor import (
    CODES,
    MEAN_MARK,
    Contents,
    LazyTensors,
    Stored,
    Strided,
    Tensor,
    Window,
    contiguous_strides,
    sizes,
)
from specstop.read.limits import check_index_size
from specstop.read.storage import Location, RemoteLocation
from specstop.spectral.spectrum import Floats, Shape

DTYPES = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}
WRITTEN = {name: name[0].upper() + str(8 * int(code[1])) for name, code in CODES.items()}
WRITTEN |= {"bfloat16": "BF16", "bool": "BOOL"}
KINDS = {"F": "float", "I": "int", "U": "uint"}
RANK_MARK = "DCP_SHARDING_INFO"

Header = dict[str, tuple[Shape, str, int, int]]


def read_safetensors(file: Window) -> Mapping[str, Tensor]:
    by_range = cache(lambda: _tensors(file, _header_bytes(file)))
    if not (local := _local(file)):
        return by_range()

    def tensor(key: str) -> Tensor:
        entry = local().file.get_slice(key)
        dtype = _dtype(entry.get_dtype())

        def read(rows: range, columns: range) -> Floats:
            return local().read(key, dtype, rows, columns)

        def stored(start: int, stop: int) -> np.ndarray:
            return cast(Stored, by_range()[key].stored)(start, stop)

        def raw() -> Window | None:
            return cast(Callable[[], Window], by_range()[key].raw)()

        return Tensor(
            tuple(entry.get_shape()), dtype, read, stored if dtype in CODES else None, raw
        )

    return LazyTensors({key: key for key in local().file.offset_keys()}, tensor)


class _LocalFile:
    def __init__(self, file: Any) -> None:
        self.file = file
        self._latest: dict[str, np.ndarray] = {}  # the package reads a whole tensor for each slice

    def read(self, key: str, dtype: str, rows: range, columns: range) -> Floats:
        if dtype == "bfloat16":
            import_module("ml_dtypes")  # it gives NumPy this type, and is slow to import
        whole = self._latest[key] if key in self._latest else self.file.get_tensor(key)
        block = whole[rows.start : rows.stop, columns.start : columns.stop]
        self._latest = {key: whole} if block.size < whole.size else {}
        with np.errstate(invalid="ignore"):  # a signalling NaN is reported later, as any other
            return np.array(block, np.float64)


@contextmanager
def _open_local(location: Location) -> Iterator[_LocalFile]:
    # Without mmap, which dies with SIGBUS when a trainer writes over the file.
    with safe_open(location.path, "numpy", backend="pread") as file:
        yield _LocalFile(file)


def _local(file: Window) -> Callable[[], _LocalFile] | None:
    if not file.whole_of or isinstance(file.whole_of[1], RemoteLocation):
        return None
    return partial(file.whole_of[0].handle, file.whole_of[1], _open_local)


def read_whole_safetensors(file: Window, is_shard: bool) -> Contents:
    """torch's writer marks a single process's files too, and names only those as shards."""
    about = metadata(file)
    if RANK_MARK in about and (not is_shard or any(map(any, saved_offsets(about).values()))):
        raise MatrixError(
            "is one rank's part of a distributed checkpoint.",
            "give the folder with every rank's file, under the names that they were saved with.",
        )
    return Contents(read_safetensors(file), is_mean=MEAN_MARK in about)


def metadata(file: Window) -> dict[str, str]:
    if local := _local(file):
        return dict(local().file.metadata() or {})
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


def saved_offsets(about: Mapping[str, str]) -> dict[str, Shape]:
    """Where each tensor lies in the whole, if a file's metadata says that it is one rank's part."""
    places = json.loads(about.get(RANK_MARK, "{}"))
    return {key: sizes(place["saved_offsets"]) for key, place in places.items()}


@lru_cache(maxsize=8)  # so that a remote one is fetched once
def _header_bytes(file: Window) -> bytes:
    length = int.from_bytes(file.read_at(0, 8), "little")
    check_index_size(length, "a header")
    return file.read_at(8, length)


def _dtype(code: str) -> str:
    return DTYPES.get(code) or KINDS.get(code[0], code[0].lower()) + code[1:].lower()


def _tensors(file: Window, text: bytes) -> Mapping[str, Tensor]:
    length = len(text)
    header, size = _header(text)
    data = file.part(8 + length, size)

    def tensor(shape: Shape, dtype: str, start: int, end: int) -> Tensor:
        def read(rows: range, columns: range) -> Floats:
            return Strided(data.part(start, end - start), dtype, (shape[1], 1)).read(rows, columns)

        def stored(first: int, stop: int) -> np.ndarray:
            strided = Strided(data.part(start, end - start), dtype, contiguous_strides(shape))
            return strided.stored(shape, first, stop)

        raw = partial(data.part, start, end - start)
        return Tensor(shape, dtype, read, stored if dtype in CODES else None, raw)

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

"""Files written by `torch.save`, in zip and legacy form, read without torch."""

import io
import re
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from specstop.errors import CheckpointError
from specstop.read.formats import nesting
from specstop.read.formats.archive import Archive
from specstop.read.formats.template import Template
from specstop.read.formats.tensor import (
    CODES,
    MEAN_MARK,
    Contents,
    LazyTensors,
    Strided,
    Tensor,
    Window,
    sizes,
    unreadable,
)
from specstop.read.formats.unpickler import PERSISTENT, Global, Pickled, unpickle
from specstop.read.limits import INDEX_BYTES, LimitError
from specstop.spectral.spectrum import Shape

LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
STORAGES = {  # the element type and its size in bytes
    "Double": ("float64", 8),
    "Float": ("float32", 4),
    "Half": ("float16", 2),
    "BFloat16": ("bfloat16", 2),
    "Long": ("int64", 8),
    "Int": ("int32", 4),
    "Short": ("int16", 2),
    "Char": ("int8", 1),
    "Byte": ("uint8", 1),
    "Bool": ("bool", 1),
    "ComplexFloat": ("complex64", 8),
    "ComplexDouble": ("complex128", 16),
    "QInt32": ("qint32", 4),
}
# Protocol 0 stores a persistent id as the text of its tuple.
TEXT_ID = re.compile(r"\('storage', <class '[\w.]*\.(\w+)'>, '(\w+)', '[^']*', (\d+)")
CACHED_PICKLE_BYTES = 2**22


class Storage(NamedTuple):
    key: str
    dtype: str
    n_bytes: int
    offset: int  # of a view, in very old files


class View(NamedTuple):
    """A tensor as its pickle describes it. Without a storage, `dtype` says what it is instead."""

    shape: Shape
    dtype: str
    storage: str | None = None
    offset: int = 0
    strides: Shape = ()


Index = tuple[dict[str, View], dict[str, float]]
_recent: deque[tuple[Template, str | None, dict[str, View]]] = deque(maxlen=2)


class TorchFile(NamedTuple):
    """A file's pickle, not yet parsed, and a way to each of its storages."""

    pickle: bytes
    storage: Callable[[str], Window]
    byte_order: str = "<"

    def tensor(self, view: View) -> Tensor:
        if (key := view.storage) is None or view.dtype not in CODES:
            return unreadable(view.shape, view.dtype)

        def strided() -> Strided:
            data = self.storage(key)
            return Strided(data, view.dtype, view.strides, view.offset, self.byte_order)

        return Tensor(
            view.shape,
            view.dtype,
            lambda rows, columns: strided().read(rows, columns),
            lambda start, stop: strided().stored(view.shape, start, stop),
            lambda: strided().raw(view.shape),
        )


def open_zip(archive: Archive, pickled: str) -> TorchFile:
    folder = pickled.removesuffix("data.pkl")
    if f"{folder}constants.pkl" in archive.names:
        raise CheckpointError(
            "is a TorchScript archive, which holds a program rather than a checkpoint.",
            "save its weights: torch.save(torch.jit.load(path).state_dict(), new_path).",
        )
    marker = f"{folder}byteorder"
    big = marker in archive.names and archive.member(marker).read(3) == b"big"
    data = archive.member(pickled).read()
    return TorchFile(data, lambda key: archive.member(f"{folder}data/{key}"), ">" if big else "<")


def read_zip(archive: Archive, pickled: str, within: str | None) -> Contents:
    opened, mark = open_zip(archive, pickled), pickled.replace("data.pkl", f"{MEAN_MARK}.json")
    views, numbers = _zip_index(opened.pickle, within)
    return Contents(LazyTensors(views, opened.tensor), numbers, mark in archive.names)


def _zip_index(data: bytes, within: str | None) -> Index:
    for template, its_part, views in _recent.copy():
        if its_part == within and (numbers := template.numbers_of(data)) is not None:
            return views, numbers
    template = Template(data)
    views, numbers = _index(template.root, within)
    if len(data) <= CACHED_PICKLE_BYTES:
        _recent.appendleft((template, within, views))
    return views, numbers


def read_legacy(file: Window, within: str | None) -> Contents:
    opened, root = open_legacy(file)
    views, numbers = _index(root, within)
    return Contents(LazyTensors(views, opened.tensor), numbers)


def open_legacy(file: Window) -> tuple[TorchFile, Any]:
    """Five pickles (magic, version, system, contents, storage keys), then each storage."""
    size = min(file.size, 2**12)
    while True:
        stream = io.BytesIO(file.read_at(0, size))
        try:
            if unpickle(stream)[0] != LEGACY_MAGIC:
                raise CheckpointError(
                    "is a pickle that torch.save did not write.",
                    "save the weights with torch.save or safetensors.",
                )
            unpickle(stream), unpickle(stream)
            start, (root, ids), end = stream.tell(), unpickle(stream), stream.tell()
            keys, _ = unpickle(stream)
            break
        except CheckpointError:
            raise
        except Exception:
            # Nothing states the pickles' length. Retry with more only if they ran off the end.
            if stream.tell() < size or size == file.size:
                raise
            if size == INDEX_BYTES:
                raise LimitError(f"holds a pickle past the limit of {size:,} bytes.") from None
            size = min(2 * size, file.size, INDEX_BYTES)

    storages = {storage.key: storage for pid in ids if (storage := _storage(pid))}
    windows, at = {}, stream.tell()
    for key in keys:
        if type(key) is not str:
            raise ValueError("a storage key is not text")
        windows[key] = file.part(at + 8, storages[key].n_bytes)
        at += 8 + storages[key].n_bytes
    return TorchFile(stream.getvalue()[start:end], windows.__getitem__), root


def _index(root: Any, within: str | None) -> Index:
    return nesting.model_tensors(root, within, view_of), nesting.numbers(root)


def _storage(pid: Any) -> Storage | None:
    if type(pid) is str and (text := TEXT_ID.match(pid)):
        pid = ("storage", Global("torch", text[1]), text[2], "cpu", int(text[3]))
    if type(pid) is not tuple or len(pid) < 5 or pid[0] != "storage":
        return None
    _, kind, key, _, count, *view = pid
    if type(kind) is not Global or type(key) is not str:
        raise ValueError("a storage has no type or key")
    name = kind.name.removesuffix("Storage")
    dtype, item = STORAGES.get(name, (name.lower(), 1))
    count, offset = sizes((count, view[0][1] if view and view[0] else 0))
    return Storage(key, dtype, count * item, offset)


def view_of(value: Any) -> View | None:
    """The tensor that a record would have rebuilt, if it is one."""
    if type(value) is not Pickled:
        return None
    name, args = value.name, value.args
    for _ in range(4):  # a parameter or a subclass wraps a plain tensor
        if (
            name.startswith("_rebuild_parameter")
            or name == "_rebuild_device_tensor_from_cpu_tensor"
        ):
            name, args = args[0].name, args[0].args
        elif name.startswith("_rebuild_from_type"):
            if args[1].name in ("DTensor", "ShardedTensor"):
                return View((), "shard")
            name, args = args[0].name, args[2]
    if name.startswith("_rebuild_tensor"):
        storage = _storage(args[0].args[0]) if args[0].maker is PERSISTENT else None
        offset, shape, strides = sizes(args[1:2])[0], sizes(args[2]), sizes(args[3])
        if storage is None or len(shape) != len(strides):
            raise ValueError("a tensor has no storage, or strides that do not fit its shape")
        dtype = args[6].name if name == "_rebuild_tensor_v3" else storage.dtype
        return View(shape, dtype, storage.key, offset + storage.offset, strides)
    if name == "_rebuild_qtensor":
        return View(sizes(args[2]), "quantised")
    if name == "_rebuild_wrapper_subclass":
        return View((), "shard" if args[0].name == "DTensor" else f"packed {args[0].name}")
    if name == "ShardedTensor":
        return View((), "shard")
    if name in ("_rebuild_meta_tensor_no_storage", "_rebuild_sparse_tensor"):
        return View((), name.split("_")[2])
    return None

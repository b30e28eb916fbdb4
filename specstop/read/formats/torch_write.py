"""Write a `torch.save` file around new tensors, without torch and without running its pickle."""

import io
import math
import pickle
import struct
import zipfile
from collections.abc import Iterable, Mapping
from typing import IO, Any

from specstop.read.formats.tensor import CODES, MEAN_MARK, contiguous_strides
from specstop.read.formats.torch_save import STORAGES, View, view_of
from specstop.read.formats.unpickler import PERSISTENT, Global, Pickled
from specstop.spectral.spectrum import Shape

ALIGNMENT = 64  # of each storage in the file, for torch.load(mmap=True)
STORAGE_CLASSES = {dtype: f"{name}Storage" for name, (dtype, _) in STORAGES.items()}


class _Pickler(pickle._Pickler):
    """Writes inert records back as the instructions that they were read from."""

    memo: dict[int, Any]
    proto: int
    write: Any
    tensors: Mapping[View, Pickled]  # the record that replaces each

    def save(self, obj: Any, save_persistent_id: bool = True) -> None:
        if type(obj) is Global:
            self._save_global(obj)
        elif type(obj) is not Pickled or id(obj) in self.memo:
            super().save(obj)  # type: ignore[misc]
        elif obj.maker is None:  # a dict's key
            self.save(obj.args[0])
        elif obj.maker is PERSISTENT:
            self.save(obj.args[0])
            self.write(pickle.BINPERSID)
        else:
            self._save_call(obj)

    def _save_global(self, name: Global) -> None:
        if self.proto < 4:
            self.write(pickle.GLOBAL + f"{name.module}\n{name.name}\n".encode())
            return
        self.save(name.module)
        self.save(name.name)
        self.write(pickle.STACK_GLOBAL)

    def _save_call(self, record: Pickled) -> None:
        view = None if record.name.startswith("_rebuild_parameter") else view_of(record)
        call = self.tensors[view] if view else record
        self.save(call.maker)
        self.save(call.args)
        self.write(pickle.NEWOBJ if call.new else pickle.REDUCE)
        self.memoize(record)  # type: ignore[attr-defined]
        for element in call.elements or ():
            self.save(element)
            self.write(pickle.APPEND)
        for key, value in (call.items or {}).items():
            self.save(key)
            self.save(value)
            self.write(pickle.SETITEM)
        if call.state is not None:
            self.save(call.state)
            self.write(pickle.BUILD)


def _tensor_record(storage: int, shape: Shape, dtype: str) -> Pickled:
    kind, size = Global("torch", STORAGE_CLASSES.get(dtype, "")), math.prod(shape)
    if not kind.name:  # newer types, such as uint16, lie in a storage of bytes
        kind, size = Global("torch.storage", "UntypedStorage"), size * int(CODES[dtype][1])
    data = Pickled(PERSISTENT, (("storage", kind, str(storage), "cpu", size),))
    hooks = Pickled(Global("collections", "OrderedDict"))
    args = data, 0, shape, contiguous_strides(shape), False, hooks
    if dtype not in STORAGE_CLASSES:
        return Pickled(
            Global("torch._utils", "_rebuild_tensor_v3"), (*args, Global("torch", dtype))
        )
    return Pickled(Global("torch._utils", "_rebuild_tensor_v2"), args)


def write_torch(
    file: IO[bytes],
    root: Any,
    protocol: int,
    tensors: Mapping[View, tuple[Shape, str, Iterable[Any]]],
    about: str,
) -> None:
    """`tensors` gives the new shape, type and pieces of bytes of each tensor under `root`."""
    pickler = _Pickler(pickled := io.BytesIO(), max(2, protocol))
    pickler.tensors = {
        view: _tensor_record(i, *tensors[view][:2]) for i, view in enumerate(tensors)
    }
    pickler.dump(root)
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("archive/data.pkl", pickled.getvalue())
        archive.writestr("archive/byteorder", "little")
        archive.writestr("archive/version", "3\n")
        archive.writestr(f"archive/{MEAN_MARK}.json", about)
        for number, (shape, dtype, pieces) in enumerate(tensors.values()):
            member = zipfile.ZipInfo(f"archive/data/{number}")
            large = math.prod(shape) * int(CODES[dtype][1]) > zipfile.ZIP64_LIMIT // 2
            member.CRC = 0
            padding = -(file.tell() + len(member.FileHeader(large)) + 4) % ALIGNMENT
            member.extra = struct.pack("<2sH", b"FB", padding) + bytes(padding)
            with archive.open(member, "w", force_zip64=large) as stream:
                for piece in pieces:
                    stream.write(piece)

"""Members of a zip file as windows, so that part of one can be read."""

import struct
import zipfile
from typing import IO, cast

from specstop.read.formats.tensor import Window


class Archive:
    def __init__(self, file: Window) -> None:
        self._file, self._zip = file, zipfile.ZipFile(cast(IO[bytes], file))
        self.names = self._zip.NameToInfo.keys()
        self.pickle = next((name for name in self.names if name.endswith("/data.pkl")), None)

    def _stored(self, offset: int, size: int) -> Window:
        mark, *lengths = struct.unpack("<4s22xHH", self._file.read_at(offset, 30))
        if mark != b"PK\3\4":
            raise ValueError("a member is not where the directory says")
        return self._file.part(offset + 30 + sum(lengths), size)

    def member(self, name: str) -> Window:
        info = self._zip.getinfo(name)
        if info.compress_type == zipfile.ZIP_STORED:
            return self._stored(info.header_offset, info.file_size)
        # Deflate packs at most 1032 to 1, which bounds what a member can honestly claim.
        if info.compress_type != zipfile.ZIP_DEFLATED or info.file_size > 1040 * self._file.size:
            raise ValueError(f"member {name!r} has an unknown compression or an impossible size")
        stream = self._zip.open(info)

        def read(at: int, size: int) -> bytes:
            stream.seek(at)
            return stream.read(size)

        return Window(read, 0, info.file_size)

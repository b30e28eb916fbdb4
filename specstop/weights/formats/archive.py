"""Members of a zip file as windows, so that part of one can be read."""

import struct
import zipfile
from typing import IO, cast

from specstop.weights.formats.tensor import Window


class Archive:
    def __init__(self, file: Window) -> None:
        self._file = file
        self._zip = zipfile.ZipFile(cast(IO[bytes], file))
        self.names = self._zip.namelist()

    def member(self, name: str) -> Window:
        info = self._zip.getinfo(name)
        if info.compress_type == zipfile.ZIP_STORED:
            lengths = struct.unpack("<HH", self._file.read_at(info.header_offset + 26, 4))
            return self._file.part(info.header_offset + 30 + sum(lengths), info.file_size)
        # Deflate packs at most 1032 to 1, which bounds what a member can honestly claim.
        if info.compress_type != zipfile.ZIP_DEFLATED or info.file_size > 1040 * self._file.size:
            raise ValueError(f"member {name!r} has an unknown compression or an impossible size")
        stream = self._zip.open(info)

        def read(at: int, size: int) -> bytes:
            stream.seek(at)
            return stream.read(size)

        return Window(read, 0, info.file_size)

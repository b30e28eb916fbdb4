"""Members of a zip file as windows, so that part of one can be read."""

import struct
import zipfile
from functools import cached_property
from typing import IO, cast

from specstop.read.formats.tensor import Window

# A central directory's entry: signature, compression, size, the name's length, and the offset.
ENTRY = struct.Struct("<4s6xH12xLH12xL")
END = struct.Struct("<4s8xLL2x")  # signature, and the directory's size and offset
LARGE = 0xFFFFFFFF  # the true value is in a Zip64 field


class Archive:
    """`zipfile` takes longer to list a checkpoint's hundreds of members than we take to read it.

    So a plain member is looked up by its name in the directory, and `zipfile` does the rest.
    """

    def __init__(self, file: Window) -> None:
        self._file, self._directory = file, b""
        mark, size, start = END.unpack(file.read_at(file.size - END.size, END.size))
        if mark == b"PK\5\6" and LARGE not in (size, start):
            self._directory = file.read_at(start, size)

    @cached_property
    def _zip(self) -> zipfile.ZipFile:
        return zipfile.ZipFile(cast(IO[bytes], self._file))

    @cached_property
    def names(self) -> list[str]:
        return self._zip.namelist()

    @property
    def pickle(self) -> str | None:
        """The name of torch's data.pkl, which it writes first."""
        if len(self._directory) > ENTRY.size:
            first = self._directory[ENTRY.size :][: ENTRY.unpack_from(self._directory)[3]]
            if first.isascii() and first.endswith(b"/data.pkl"):
                return first.decode()
        return next((name for name in self.names if name.endswith("/data.pkl")), None)

    def has(self, name: str) -> bool:
        if self._directory and name.isascii() and name.encode() not in self._directory:
            return False
        return self._plain(name) is not None or name in self.names

    def _plain(self, name: str) -> tuple[int, int] | None:
        """The offset and size of a member that is small enough and not compressed."""
        wanted, at = name.encode(), ENTRY.size - 1
        while (at := self._directory.find(wanted, at + 1)) >= 0:
            mark, packing, size, length, offset = ENTRY.unpack_from(
                self._directory, at - ENTRY.size
            )
            if (mark, length, packing) == (b"PK\1\2", len(wanted), zipfile.ZIP_STORED):
                return None if LARGE in (size, offset) else (offset, size)
        return None

    def _stored(self, offset: int, size: int) -> Window:
        mark, *lengths = struct.unpack("<4s22xHH", self._file.read_at(offset, 30))
        if mark != b"PK\3\4":
            raise ValueError("a member is not where the directory says")
        return self._file.part(offset + 30 + sum(lengths), size)

    def member(self, name: str) -> Window:
        if found := self._plain(name):
            return self._stored(*found)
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

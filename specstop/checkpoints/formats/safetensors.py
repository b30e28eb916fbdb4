"""The safetensors format: eight bytes of length, a JSON header, then the data.

The `safetensors` package needs a local path and maps the whole file. This reads from any
seekable file, and only the bytes of the block that is asked for.
"""

import json
import math
from functools import lru_cache

from specstop.checkpoints.formats.tensor import Strided, Tensor, Window, sizes
from specstop.checkpoints.limits import check_index_size
from specstop.spectral.spectrum import Floats, Shape

DTYPES = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}
KINDS = {"F": "float", "I": "int", "U": "uint"}
CACHED_HEADER_BYTES = 2**20

Header = dict[str, tuple[Shape, str, int, int]]


def read_safetensors(file: Window) -> dict[str, Tensor]:
    length = int.from_bytes(file.read_at(0, 8), "little")
    check_index_size(length, "a header")
    parse = _header if length <= CACHED_HEADER_BYTES else _header.__wrapped__
    header = parse(file.read_at(8, length))
    data = file.part(8 + length, max((end for *_, end in header.values()), default=0))

    def tensor(shape: Shape, dtype: str, start: int, end: int) -> Tensor:
        def read(rows: range, columns: range) -> Floats:
            return Strided(data.part(start, end - start), dtype, (shape[1], 1)).read(rows, columns)

        return Tensor(shape, dtype, read)

    return {key: tensor(*entry) for key, entry in header.items()}


@lru_cache(maxsize=2)  # the checkpoints of one run have the same header
def _header(text: bytes) -> Header:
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
        dtype = DTYPES.get(code) or KINDS.get(code[0], code[0].lower()) + code[1:].lower()
        header[key] = shape, dtype, start, end
    return header

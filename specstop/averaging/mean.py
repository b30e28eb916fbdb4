"""The mean of each tensor, as pieces that are computed when they are written."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from specstop.errors import CheckpointError
from specstop.hints import flag, say
from specstop.read.formats.tensor import FLOATS, Tensor, as_bits, as_numbers, parsing
from specstop.read.weights.loading import about
from specstop.read.weights.refusals import FULL_PRECISION, QUANTISED
from specstop.spectral.spectrum import Floats, Shape

PIECE = 2**20  # elements for one thread at a time
BLOCK = 2**17  # of those, the most that are summed at once, so as to stay in the processor's cache
Piece = Callable[[], np.ndarray]


@dataclass(frozen=True)
class Member:
    """One checkpoint of a mean. It counts `count` times if it is a mean of so many itself."""

    path: str
    tensors: Mapping[str, Tensor]
    count: int = 1
    remote: bool = False  # each read is a request, so reads should be large

    def bits(self, key: str, start: int, stop: int) -> np.ndarray:
        stored = self.tensors[key].stored
        assert stored
        try:
            return stored(start, stop)
        except Exception:
            with about(self.path), parsing(f"the tensor {key!r}"):
                raise

    def values(self, key: str, start: int, stop: int) -> np.ndarray:
        return as_numbers(self.bits(key, start, stop), self.tensors[key].dtype)


class Planned(NamedTuple):
    """A tensor of the output."""

    shape: Shape
    dtype: str
    pieces: list[Piece]

    def computed(self) -> np.ndarray:
        pieces = [piece() for piece in self.pieces] or [np.empty(0)]
        return np.concatenate(pieces).reshape(self.shape)


def check_alike(members: Sequence[Member]) -> None:
    """Every checkpoint must have the same plain tensors as the last."""
    last = members[-1]
    for member in members:
        for key in sorted(member.tensors.keys() ^ last.tensors.keys()):
            has, lacks = (member, last) if key in member.tensors else (last, member)
            raise CheckpointError(
                f"{lacks.path} has no tensor {key!r}, which {has.path} has.",
                say(
                    "average checkpoints of one model: narrow the span with {} and {}.",
                    flag("start"),
                    flag("end"),
                ),
            )
        for key, tensor in member.tensors.items():
            _check_plain(member.path, key, tensor, alone=len(members) == 1)
            other = last.tensors[key]
            if tensor.shape != other.shape or (tensor.dtype in FLOATS) != (other.dtype in FLOATS):
                raise CheckpointError(
                    f"{key!r} is {tensor.dtype} {tensor.shape} in {member.path}, and "
                    f"{other.dtype} {other.shape} in {last.path}.",
                    say(
                        "average checkpoints of one model: narrow the span with {} and {}.",
                        flag("start"),
                        flag("end"),
                    ),
                )


def _check_plain(path: str, key: str, tensor: Tensor, alone: bool) -> None:
    whole_numbers = "int" in tensor.dtype and len(tensor.shape) > 1
    packed = QUANTISED.search(key) or (whole_numbers and re.search(r"weight$|_blocks$", key))
    if (packed and not alone) or re.search("float[48]|quantised|packed", tensor.dtype):
        raise CheckpointError(
            f"{path} stores {key!r} quantised ({tensor.dtype}), so it cannot be averaged.",
            FULL_PRECISION,
        )
    if tensor.stored is None:
        raise CheckpointError(
            f"{path} stores {key!r} as {tensor.dtype}, which cannot be averaged.",
            "save whole, dense tensors of real numbers.",
        )


def ranges(size: int, step: int) -> Iterator[tuple[int, int]]:
    return ((start, min(size, start + step)) for start in range(0, size, step))


def plan_mean(members: Sequence[Member], key: str, dtype: str, divisor: int = 0) -> Planned:
    """Whole numbers and booleans are the last checkpoint's. `divisor` replaces the count."""
    shape, divisor = members[-1].tensors[key].shape, divisor or sum(m.count for m in members)
    work = partial(_mean, members, key, dtype, divisor)
    piece = work if dtype in FLOATS else partial(members[-1].bits, key)
    return Planned(shape, dtype, [partial(piece, *at) for at in ranges(math.prod(shape), PIECE)])


def _mean(
    members: Sequence[Member], key: str, dtype: str, divisor: int, start: int, stop: int
) -> np.ndarray:
    out = np.empty(stop - start, FLOATS[dtype])
    for first, end in ranges(stop - start, PIECE if members[-1].remote else BLOCK):
        at = key, start + first, start + end
        with np.errstate(invalid="ignore", over="ignore"):
            total: Floats = members[0].values(*at).astype(np.float64)
            if members[0].count > 1:
                total *= members[0].count
            for member in members[1:]:
                values = member.values(*at)
                total += values if member.count == 1 else values.astype(float) * member.count
            total /= divisor
        if not np.isfinite(total).all():
            total = _mask(members, *at)
        out[first:end] = as_bits(total, dtype)
    return out


def _mask(members: Sequence[Member], key: str, start: int, stop: int) -> Floats:
    """Infinities in every checkpoint make a mask, which is the last one's. Else, an error."""
    infinite = []
    for member in members:
        values = member.values(key, start, stop)
        if np.isnan(values).any():
            raise not_finite(member.path, key)
        infinite += [member] if np.isinf(values).any() else []
    if infinite and (len(infinite) < len(members)):
        raise not_finite(infinite[0].path, key)
    return values.astype(np.float64)


def not_finite(path: str, key: str) -> CheckpointError:
    return CheckpointError(
        f"{path} holds NaN or infinite values in {key!r}.",
        say("leave it out of the span with {} or {}.", flag("start"), flag("end")),
    )

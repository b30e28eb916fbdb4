"""The mean of each tensor, as pieces that are computed when they are written."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np

from specstop.errors import CheckpointError
from specstop.hints import flag, say
from specstop.read.formats.tensor import FLOATS, Tensor, as_bits, as_numbers, parsing
from specstop.read.weights.loading import about
from specstop.spectral.spectrum import Floats, Shape

PIECE = 2**20  # elements for one thread at a time
BLOCK = 2**17  # of those, the most that are summed at once, so as to stay in the processor's cache
NOT_LEARNED = re.compile(r"mask|step|count|(?<![a-z])(num|n|iters?|epochs?|updates)(?![a-z])")

Piece = Callable[[], np.ndarray]


@dataclass(frozen=True)
class Member:
    """One checkpoint of a mean, or a mean of several that counts for all of them."""

    path: str
    tensors: Mapping[str, Tensor]
    weight: float = 1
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


def ranges(size: int, step: int) -> Iterator[tuple[int, int]]:
    return ((start, min(size, start + step)) for start in range(0, size, step))


def plan_mean(members: Sequence[Member], key: str, dtype: str) -> Planned:
    """Whole numbers, masks and counters are the last checkpoint's."""
    if dtype in FLOATS and len(members) > 1 and _is_mask_or_counter(members, key):
        members = members[-1:]
    if dtype not in FLOATS:
        return plan_copy(members[-1], key)
    shape, divisor = members[-1].tensors[key].shape, sum(m.weight for m in members)
    piece = partial(_mean, members, key, dtype, divisor)
    return Planned(shape, dtype, [partial(piece, *at) for at in ranges(math.prod(shape), PIECE)])


def plan_copy(member: Member, key: str) -> Planned:
    shape, dtype, *_ = member.tensors[key]
    pieces: list[Piece] = [partial(member.bits, key, *at) for at in ranges(math.prod(shape), PIECE)]
    return Planned(shape, dtype, pieces)


def _is_mask_or_counter(members: Sequence[Member], key: str) -> bool:
    """Whether floats stand for whole numbers, of which a mean would make no sense."""
    size, name = math.prod(members[-1].tensors[key].shape), key.rpartition(".")[2]
    if name in ("weight", "bias") or not size:
        return False
    counts, seen = size == 1 or NOT_LEARNED.search(name), set()
    for member, at in product(members[::-1], [(0, min(size, 64)), *ranges(size, PIECE)]):
        values = member.values(key, *at)
        if not (values == np.floor(values) if counts else (values == 0) | (values == 1)).all():
            return False
        seen.add(bool(values.min() < values.max()))
    return bool(counts) or True in seen


def _mean(
    members: Sequence[Member], key: str, dtype: str, divisor: float, start: int, stop: int
) -> np.ndarray:
    out = np.empty(stop - start, FLOATS[dtype])
    for first, end in ranges(stop - start, PIECE if members[-1].remote else BLOCK):
        at = key, start + first, start + end
        with np.errstate(invalid="ignore", over="ignore"):
            total: Floats = members[0].values(*at).astype(np.float64)
            if members[0].weight != 1:
                total *= members[0].weight
            for member in members[1:]:
                values = member.values(*at)
                total += values if member.weight == 1 else values.astype(float) * member.weight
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

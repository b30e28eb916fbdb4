"""The mean of one module's LoRA updates, as a new pair of factors.

The mean of the products BA is not the product of the means of B and A. But with the pairs side by
side, the product is the sum of the updates. A singular value decomposition then lowers its rank.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from specstop.averaging.mean import Member, not_finite
from specstop.spectral.spectrum import Floats, Shape


@dataclass(frozen=True)
class Factors:
    """`down` has the rank as its first axis and `up` as its second, unless they are `flipped`.

    In a grouped convolution, each group of outputs has its own share of the rank.
    """

    module: str
    down: str
    up: str
    down_shape: Shape
    up_shape: Shape
    flipped: bool = False  # both are stored transposed, as by mlx-lm

    @property
    def rank(self) -> int:
        return self.down_shape[0]

    @property
    def groups(self) -> int:
        return self.rank // self.up_shape[1]

    def rank_of_mean(self, count: int, most: int | None) -> int:
        """No higher than the matrix's own, nor than `most`."""
        full = min(self.up_shape[0], self.groups * math.prod(self.down_shape[1:]))
        rank = min(count * self.rank, full, most or full)
        return max(1, rank // self.groups) * self.groups

    def shapes(self, rank: int) -> dict[str, Shape]:
        down = (rank, *self.down_shape[1:])
        up = (self.up_shape[0], rank // self.groups, *self.up_shape[2:])
        step = -1 if self.flipped else 1
        return {self.down: down[::step], self.up: up[::step]}

    def mean(
        self, members: Sequence[Member], rank: int, gains: Sequence[float]
    ) -> tuple[dict[str, Floats], float, float]:
        """The factors nearest to the sum of each update times its gain, flattened.

        Also the squared norms of what they miss, and of that sum.
        """
        each = self.rank // self.groups
        down = np.concatenate(
            [self._read(m, self.down).reshape(self.groups, each, -1) for m in members], axis=1
        )
        ups = (self._read(m, self.up).reshape(self.groups, -1, each) for m in members)
        up = np.concatenate([gain * own for gain, own in zip(gains, ups, strict=True)], axis=2)
        kept, missed = rank // self.groups, 0.0
        whole = float(((up.swapaxes(1, 2) @ up) * (down @ down.swapaxes(1, 2))).sum())
        if kept < down.shape[1]:
            (left, a), (right, b) = np.linalg.qr(up), np.linalg.qr(down.swapaxes(1, 2))
            u, sizes, v = np.linalg.svd(a @ b.swapaxes(1, 2), full_matrices=False)
            root, missed = np.sqrt(sizes[:, :kept]), float((sizes[:, kept:] ** 2).sum())
            up = left @ u[:, :, :kept] * root[:, None, :]
            down = root[:, :, None] * (v[:, :kept] @ right.swapaxes(1, 2))
        spare = kept - down.shape[1]
        down = np.pad(down, [(0, 0), (0, spare), (0, 0)]).reshape(rank, -1)
        up = np.pad(up, [(0, 0), (0, 0), (0, spare)]).reshape(-1, kept)
        if self.flipped:
            down, up = down.T, up.T
        return {self.down: down.ravel(), self.up: up.ravel()}, missed, whole

    def _read(self, member: Member, key: str) -> Floats:
        shape = member.tensors[key].shape
        values = member.values(key, 0, math.prod(shape)).astype(np.float64).reshape(shape)
        if not np.isfinite(values).all():
            raise not_finite(member.path, key)
        return values.T if self.flipped else values

"""A model's tensors as named matrices. Errors continue "<checkpoint> …"."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from specstop.runs.options import ReadOptions
from specstop.spectral.spectrum import Floats
from specstop.weights.formats.tensor import Tensor, parsing
from specstop.weights.fused import Fused, Slice
from specstop.weights.names import Projection, configured_stack, projections
from specstop.weights.refusals import check_matrix, check_whole
from specstop.weights.selection import MatrixInfo, Target, choose


@dataclass(frozen=True)
class Model:
    tensors: Mapping[str, Tensor]
    config: dict[str, Any]
    options: ReadOptions
    numbers: dict[str, float] = field(default_factory=dict)
    notes: tuple[str, ...] = ()

    @cached_property
    def _projections(self) -> dict[str, Projection]:
        return projections(tuple(self.tensors), configured_stack(self.config))

    @cached_property
    def targets(self) -> list[Target]:
        """Named matrices in order, then every other tensor."""
        offered = []
        for key, tensor in self.tensors.items():
            found = self._projections.get(key)
            fused = self._is_fused(key)
            for part in found.parts if found else "qkv" if fused else [""]:
                name = f"{found.prefix}.{part}" if found and found.prefix else None
                offered.append(Target(key, part if fused else "", name, tensor.shape))
            if fused:
                offered.append(Target(key, "all", None, tensor.shape))
        counts = Counter(target.name for target in offered if target.name)
        offered = [replace(t, ambiguous=True) if counts[t.name or ""] > 1 else t for t in offered]
        return sorted(offered, key=Target.order)

    def _is_fused(self, key: str) -> bool:
        if found := self._projections.get(key):
            return len(found.parts) > 1
        # --layout says that a tensor with an unknown name and three times the outputs is fused.
        shape = self.tensors[key].shape
        triple = len(shape) == 2 and shape[0] == 3 * shape[1]
        return bool(self.options.layout and (triple or self.options.kv_heads))

    def choose(self, matrix: str | None) -> Target:
        return choose(matrix, self.targets)

    def remark_if_frozen(self, target: Target) -> str | None:
        return None

    def find(self, target: Target) -> Target:
        """The matrix that another checkpoint of the run called `target`."""
        if target.key in self.tensors:
            return replace(target, shape=self.tensors[target.key].shape)
        same = (own for own in self.targets if own.identity == target.identity)
        return next(same, None) or choose(target.label, self.targets)

    def _slice(self, target: Target) -> Slice | None:
        check_matrix(target.key, self.tensors)
        found = self._projections.get(target.key) or Projection(target.key, "", "qkv", None, None)
        output = self.tensors[found.output].shape if found.output else ()
        output_shape = output if len(output) == 2 and all(output) else None
        if output_shape:
            check_whole(target.key, output_shape, self.config)
        if target.part in ("", "all"):
            return None
        shape = self.tensors[target.key].shape
        return Fused(found, shape, output_shape, self.config, self.options).slice(target.part)

    def describe(self, target: Target) -> MatrixInfo:
        shape, dtype, _ = self.tensors[target.key]
        info = MatrixInfo(target.label, target.key, shape, dtype=dtype)
        if (cut := self._slice(target)) is None:
            return info
        size = sum(map(len, cut.ranges))
        shape = (size, shape[1]) if cut.axis == 0 else (shape[0], size)
        return replace(info, shape=shape, slice=str(cut), assumed=cut.assumed)

    def read(self, target: Target) -> Floats:
        cut, tensor = self._slice(target), self.tensors[target.key]
        with parsing("a tensor"):
            if cut is None:
                return tensor.read_all()
            rows, columns = map(range, tensor.shape)
            blocks = [
                tensor.read(rows, s) if cut.axis else tensor.read(s, columns) for s in cut.ranges
            ]
            return blocks[0] if len(blocks) == 1 else np.concatenate(blocks, axis=cut.axis)

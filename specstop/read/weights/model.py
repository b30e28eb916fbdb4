"""A model's tensors as named matrices. Errors continue "<checkpoint> …"."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from specstop.errors import MatrixError
from specstop.naming.keys import Projection, configured_stack, own_config, projections
from specstop.naming.targets import MatrixInfo, Target, choose, default
from specstop.options import ReadOptions
from specstop.read.formats.tensor import Tensor, flattened, parsing
from specstop.read.weights.fused import Fused, Slice, config_size
from specstop.read.weights.lora import Experts
from specstop.read.weights.refusals import MERGE_FIRST, check_alone, check_matrix, check_whole
from specstop.spectral.spectrum import Floats

ATTENTION = re.compile(r"qkv|att(n|ention)|mha", re.IGNORECASE)
NOT_ATTENTION = re.compile(
    r"mlp|ffn?\b|feed_?forward|embed|head|wte|wpe|(?<![a-z])(fc|up|gate|linear\d|intermediate)",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Model:
    tensors: Mapping[str, Tensor]
    config: dict[str, Any]
    options: ReadOptions
    numbers: dict[str, float] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    trained: Collection[str] | None = None  # the keys that train, where that is known
    refused: Mapping[str, str] = field(default_factory=dict)  # keys, with the reason
    base: "Model | None" = None  # of an adapter, whose tensors here are merged into it
    base_name: str = ""
    holds_base: bool = False  # the adapter's own file has that base's weights
    experts: tuple[Experts, ...] = ()  # adapters that are not merged into `tensors`
    _slices: dict[Target, Slice | None] = field(default_factory=dict, init=False)

    def _matrix(self, key: str) -> Tensor:
        """The tensor, flattened if it is a convolution's kernel."""
        tensor = self.tensors[key]
        if len(tensor.shape) <= 2 or not key.endswith("weight"):
            return tensor
        return tensor if "expert" in key or key in self._projections else flattened(tensor)

    @cached_property
    def _projections(self) -> dict[str, Projection]:
        return projections(tuple(self.tensors), configured_stack(self.config))

    @cached_property
    def _sorted_keys(self) -> list[str]:
        return sorted(self.tensors)

    @cached_property
    def targets(self) -> list[Target]:
        """Named matrices in order, then every other tensor."""
        offered = []
        for key in self.tensors:
            tensor, found = self._matrix(key), self._projections.get(key)
            fused = self._is_fused(key)
            for part in found.parts if found else "qkv" if fused else [""]:
                name = f"{found.prefix}.{part}" if found and found.prefix else None
                trains = None if self.trained is None else key in self.trained
                offered.append(
                    Target(key, part if fused else "", name, tensor.shape, trains=trains)
                )
            if fused:
                offered.append(Target(key, "all", None, tensor.shape))
        counts = Counter(target.name for target in offered if target.name)
        offered = [replace(t, ambiguous=True) if counts[t.name or ""] > 1 else t for t in offered]
        return sorted(offered, key=Target.order)

    def _is_fused(self, key: str) -> bool:
        if found := self._projections.get(key):
            return len(found.parts) > 1
        # --layout says so of a tensor with an unknown name, if it has the shape for Q, K and V.
        if not self.options.layout or len(shape := self.tensors[key].shape) != 2:
            return False
        heads = self.options.heads or config_size(self.config, "heads") or 0
        kv_heads = self.options.kv_heads or heads
        fits = shape[0] * heads == shape[1] * (heads + 2 * kv_heads) if heads else False
        fits = fits or shape[0] == 3 * shape[1] or ("qkv" in key.lower() and kv_heads != heads)
        return fits and bool(ATTENTION.search(key) or not NOT_ATTENTION.search(key))

    def remark_if_frozen(self, target: Target) -> str | None:
        trained = [own for own in self.targets if own.name and own.trains]
        if target.trains is not False or not trained:
            return None
        return (
            f"{target.label} is frozen, and can give no verdict. {default(trained).label} trains."
        )

    def find(self, target: Target) -> Target:
        """The matrix that another checkpoint of the run called `target`."""
        if target.key in self.tensors:
            return replace(target, shape=self._matrix(target.key).shape)
        same = (own for own in self.targets if own.identity == target.identity)
        return next(same, None) or choose(target.label, self.targets)

    def _check(self, key: str) -> None:
        tensors = self.tensors
        check_matrix(key, self._matrix(key), tensors)
        if key in self.refused:
            raise MatrixError(f"{self.refused[key]}, so it has no effective {key!r}.", MERGE_FIRST)
        if ".base_layer." in key and key not in (self.trained or ()):
            raise MatrixError(f"has {key!r}, the frozen base of an unknown adapter.", MERGE_FIRST)
        check_alone(key, self._sorted_keys, key in self._projections)

    def _slice(self, target: Target) -> Slice | None:
        if target not in self._slices:
            self._slices[target] = self._find_slice(target)
        return self._slices[target]

    def _find_slice(self, target: Target) -> Slice | None:
        key, tensors = target.key, self.tensors
        self._check(key)
        found = self._projections.get(key) or Projection(key, "", "qkv", None, None)
        output = tensors[found.output].shape if found.output else ()
        output_shape = output if len(output) == 2 and all(output) else None
        config, shape = own_config(self.config, key), tensors[key].shape
        if output_shape:
            check_whole(key, output_shape, config)
        biases = tensors.get(f"{key.rsplit('.', 2)[0]}.attention_biases")
        heads = biases.shape[0] if biases and biases.shape else None
        fused = Fused(found, shape, output_shape, config, self.options, heads)
        if found.parts == "q" and output_shape and shape[0] == 2 * output_shape[1]:
            k, v = (tensors.get(key.replace("q_proj", f"{part}_proj")) for part in "kv")
            if "q_proj" in key and k and v and k.shape == v.shape:
                return fused.ungated()
        return None if target.part in ("", "all") else fused.slice(target.part)

    def describe(self, target: Target) -> MatrixInfo:
        shape, dtype, *_ = self._matrix(target.key)
        info = MatrixInfo(target.label, target.key, shape, dtype=dtype)
        if (cut := self._slice(target)) is None:
            stored = self.tensors[target.key].shape
            kernel = f"a kernel of {'×'.join(map(str, stored))}, flattened"
            return info if stored == shape else replace(info, slice=kernel)
        size = sum(map(len, cut.ranges))
        shape = (size, shape[1]) if cut.axis == 0 else (shape[0], size)
        return replace(info, shape=shape, slice=str(cut), assumed=cut.assumed)

    def read_whole(self, key: str) -> Floats:
        """The tensor as one matrix, whatever is fused in it."""
        self._check(key)
        with parsing("a tensor"):
            return self._matrix(key).read_all()

    def read(self, target: Target) -> Floats:
        cut, tensor = self._slice(target), self._matrix(target.key)
        with parsing("a tensor"):
            if cut is None:
                return tensor.read_all()
            rows, columns = map(range, tensor.shape)
            blocks = [
                tensor.read(rows, s) if cut.axis else tensor.read(s, columns) for s in cut.ranges
            ]
            return blocks[0] if len(blocks) == 1 else np.concatenate(blocks, axis=cut.axis)

"""Whether our default matrix is the V that a model's own attention mixes.

The truth comes from gradients. The values that an attention mixes depend on exactly the entries of
V, and the weights with which it mixes them depend on none of those.
"""

import tempfile
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

import specstop
from experiments.sweep.tiny import build, inputs
from specstop.naming.keys import NAME

PRODUCTS = ("matmul", "bmm", "__matmul__", "einsum")
# Each has a V of its own, which the model's source shows to be the one that we take.
BEYOND_THE_TEST = {
    "diffllama": "mixes each half of its values apart",
    "doge": "makes its mask from its values",
    "led": "mixes in overlapping chunks",
}


class Outcome(NamedTuple):
    kind: str
    result: str  # right | refused | wrong | unchecked | unbuilt
    one_stack: bool = False  # of softmax attention
    detail: str = ""


class _FoundError(Exception):
    """Ends a forward pass that has shown what was wanted."""


class Mixing(TorchFunctionMode):
    """Finds the first attention whose values depend on a parameter."""

    def __init__(self, parameter: torch.Tensor | None) -> None:
        self.parameter, self.attends, self._armed = parameter, False, False
        self.in_values: torch.Tensor | None = None
        self.in_weights: torch.Tensor | None = None

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, tensors = function.__name__, [a for a in args if isinstance(a, torch.Tensor)]
        if name == "softmax" and tensors and tensors[0].ndim >= 3:
            self._armed = True
        elif name == "scaled_dot_product_attention" and len(tensors) >= 3:
            self._look(tensors[:2], tensors[2])
        elif name in PRODUCTS and self._armed and len(tensors) == 2:
            self._armed = False
            weights, values = tensors if tensors[0].min() >= 0 else tensors[::-1]
            if weights.min() >= 0:
                self._look([weights], values)
        return function(*args, **kwargs or {})

    def _look(self, weights: list[torch.Tensor], values: torch.Tensor) -> None:
        self.attends = True
        if self.parameter is None:
            raise _FoundError
        if (reach := self._reach([values])).any():
            self.in_values, self.in_weights = reach, self._reach(weights)
            raise _FoundError

    def _reach(self, tensors: list[torch.Tensor]) -> torch.Tensor:
        total = sum((tensor * torch.randn_like(tensor)).sum() for tensor in tensors)
        found = None
        if total.requires_grad:
            (found,) = torch.autograd.grad(
                total, self.parameter, retain_graph=True, allow_unused=True
            )
        return torch.zeros_like(self.parameter, dtype=torch.bool) if found is None else found != 0


def mixing_of(model: Any, parameter: torch.Tensor | None) -> Mixing:
    mixing = Mixing(parameter)
    for given in inputs(model):
        with suppress(Exception), mixing:
            model(**given)
        if mixing.in_values is not None or (parameter is None and mixing.attends):
            break
    return mixing


def spectrum(weight: torch.Tensor) -> np.ndarray:
    return np.sort(np.linalg.svd(weight.detach().double().numpy(), compute_uv=False) ** 2)


def agree(ours: np.ndarray, theirs: np.ndarray) -> bool:
    return ours.shape == theirs.shape and np.allclose(ours, theirs, atol=1e-5 * theirs[-1])


def readings(model: Any) -> list[tuple[Any, np.ndarray]]:
    """The matrix and its eigenvalues, live and as saved."""
    monitor = specstop.Monitor(model)
    monitor.update(1)
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        saved = specstop.scan(folder)
    return [(monitor.matrix, monitor.latest.eigenvalues), (saved.matrix, saved[0].eigenvalues)]


def check(kind: str) -> Outcome:
    try:
        model = build(kind)
    except Exception as error:
        return Outcome(kind, "unbuilt", detail=" ".join(repr(error).split())[:120])
    alone = not (model.config.sub_configs or model.config.is_encoder_decoder)
    try:
        (live, _), (saved, _) = both = readings(model)
    except specstop.SpecstopError as error:
        detail = " ".join(error.message.split())[:200]
        return Outcome(kind, "refused", alone and mixing_of(model, None).attends, detail)
    except Exception as error:  # Transformers cannot save it
        return Outcome(kind, "unbuilt", detail=repr(error)[:200])
    parameter = model.get_parameter(live.key)
    mixing = mixing_of(model, parameter)
    one_stack, detail = (
        alone and mixing.attends,
        f"{live.name} {live.key}; saved {saved.name} {saved.key}",
    )
    detail += " assumed" * bool(saved.assumed)
    if live.name != saved.name and NAME.fullmatch(live.name):
        return Outcome(kind, "wrong", one_stack, f"names differ: {detail}")
    if mixing.in_values is None or kind in BEYOND_THE_TEST:
        same = agree(both[0][1], both[1][1])
        return Outcome(kind, "unchecked" if same else "wrong", one_stack, detail)
    rows, columns = mixing.in_values.any(dim=1), mixing.in_values.any(dim=0)
    truth = spectrum(parameter[rows][:, columns])
    right = all(agree(ours, truth) for _, ours in both)
    right &= not (mixing.in_values & mixing.in_weights).any()
    return Outcome(kind, "right" if right else "wrong", one_stack, detail)

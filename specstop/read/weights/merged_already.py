"""A state dict that was saved after PEFT's `merge_adapter()` has BA in its base weights already."""

from itertools import islice

import numpy as np

from specstop.hints import flag, say
from specstop.read.formats.tensor import FLOATS, Tensor
from specstop.read.weights.lora import AdapterError, BaseKeys, Merged
from specstop.read.weights.model import Model

MODULES, ROWS = 4, 256  # that are looked at
UNCHECKED = (
    "Its base weights are taken to be without the adapter. If it was saved after merge_adapter(), "
    "pass --base, and that is checked."
)


def is_merged_already(merged: Merged, base: Model | None) -> bool:
    """Without the base, it raises where the weights hold the update far too exactly for chance."""
    keys, found = BaseKeys(base.tensors if base else ()), []
    plain = (k for k in sorted(merged.adapted) if _is_matrix(merged.before[k]))
    for key in islice(plain, MODULES):
        stored = _top(merged.before[key])
        update = _top(merged.tensors[key]) - stored
        original = base.tensors[own] if base and (own := keys.find(key)) else None
        if original and _is_matrix(original) and original.shape == merged.before[key].shape:
            stored -= _top(original)
        elif base:
            continue
        if size := float(np.linalg.norm(update)):
            share, error = float(np.vdot(stored, update)) / size**2, float(stored.std()) / size
            found.append(share > 0.5 if base else abs(share - 1) < 3 * error < 0.6)
    if base or not (found and all(found)):
        return bool(found) and all(found)
    raise AdapterError(
        "holds LoRA factors, and base weights that seem to have them merged in already.",
        say(
            "pass {} with the model that it was trained from, to settle that.",
            flag("base", "MODEL"),
        ),
    )


def _is_matrix(tensor: Tensor) -> bool:
    return len(tensor.shape) == 2 and tensor.dtype in FLOATS


def _top(matrix: Tensor) -> np.ndarray:
    return matrix.read(range(min(ROWS, matrix.shape[0])), range(matrix.shape[1]))

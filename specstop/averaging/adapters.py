"""The mean of LoRA adapters: their factors side by side, at a higher rank.

The mean of the updates BA is not the product of the means of B and A. But with n pairs joined,
the product is the sum of the updates, so n times the rank at the same alpha gives their mean.
"""

import math
import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from specstop.averaging.mean import Member, Planned, not_finite, plan_mean
from specstop.errors import CheckpointError
from specstop.hints import flag, say
from specstop.read.formats.tensor import as_bits
from specstop.read.weights import lora

# PEFT's A and mlx-lm's b have the rank as their first axis, and the other two as their second.
FACTOR = re.compile(
    r"\.(?:(lora_(?:embedding_)?A|lora_b)|lora_(?:embedding_)?B|lora_a)(\.weight)?$"
)
SCALES = ("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "lora_parameters")
PLAIN_WEIGHTS = ("IA3", "PROMPT_TUNING")  # adapters that are linear in what they store
MERGE_EACH = "merge each checkpoint with PEFT (merge_and_unload), and average the merged models."


def is_joined(members: Sequence[Member], configs: Sequence[Mapping[str, Any]]) -> bool:
    """Whether these are LoRA adapters to join. Raises for adapters that have no exact mean."""
    last, config = members[-1], configs[-1]
    factors = [key for key in last.tensors if re.search(r"\.lora_", key)]
    other_kind = config.get("peft_type", "LORA") != "LORA"
    if len(members) == 1 or config.get("peft_type") in PLAIN_WEIGHTS:
        return False
    if not (factors or other_kind):
        return False
    if not config:
        raise CheckpointError(
            f"{last.path} holds LoRA factors, such as {factors[0]!r}, and no adapter_config.json, "
            "so their mean cannot be written at a higher rank.",
            MERGE_EACH,
        )
    odd = (k for k in factors if not FACTOR.search(k) and not k.endswith(".lora_B.bias"))
    what = lora.variant(config) or ("target_parameters" if config.get("target_parameters") else "")
    if what := what or next(odd, ""):
        raise CheckpointError(
            f"{last.path} is an adapter that has no exact mean, because of {what}.", MERGE_EACH
        )
    for member, own in zip(members, configs, strict=True):
        for name in (name for name in SCALES if own.get(name) != config.get(name)):
            raise CheckpointError(
                f"{member.path} and {last.path} differ in their adapter's {name}.",
                say(
                    "average checkpoints of one training: narrow the span with {} and {}.",
                    flag("start"),
                    flag("end"),
                ),
            )
    return True


def plan_joined(members: Sequence[Member], key: str, dtype: str) -> Planned:
    if key.endswith(".lora_B.bias"):  # the adapter's scale applies to it, and is divided by n
        return plan_mean(members, key, dtype, divisor=1)
    if not (found := FACTOR.search(key)):
        return plan_mean(members, key, dtype)
    shape = list(members[-1].tensors[key].shape)
    axis = 0 if found[1] else 1
    if key.endswith(("lora_a", "lora_b")) and len(shape) != 2:
        raise CheckpointError(f"{members[-1].path} adapts experts, in {key!r}.", MERGE_EACH)
    shape[axis] *= len(members)
    return Planned(tuple(shape), dtype, [partial(_joined, members, key, axis, dtype)])


def _joined(members: Sequence[Member], key: str, axis: int, dtype: str) -> np.ndarray:
    shape, parts = members[-1].tensors[key].shape, []
    for member in members:
        values = member.values(key, 0, math.prod(shape)).astype(np.float64)
        if not np.isfinite(values).all():
            raise not_finite(member.path, key)
        parts.append(as_bits(values, dtype).reshape(shape))
    return np.concatenate(parts, axis).ravel()


def joined_config(config: Mapping[str, Any], count: int) -> dict[str, Any]:
    """The configuration under which `count` joined adapters act as their mean."""
    if own := config.get("lora_parameters"):  # mlx-lm, which states the scale itself
        own = own | {"rank": own["rank"] * count, "scale": own["scale"] / count}
        return {**config, "lora_parameters": own}
    ranks = {name: rank * count for name, rank in (config.get("rank_pattern") or {}).items()}
    new = {**config, "r": config["r"] * count, "rank_pattern": ranks}
    if config.get("use_rslora"):  # it divides alpha by the root of the rank
        root, alphas = math.sqrt(count), config.get("alpha_pattern") or {}
        new["lora_alpha"] = config["lora_alpha"] / root
        new["alpha_pattern"] = {name: alpha / root for name, alpha in alphas.items()}
    return new

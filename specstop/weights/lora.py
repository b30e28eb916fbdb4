"""LoRA adapters, merged into their base as W₀ + s·BA. Errors continue "<checkpoint> …"."""

import math
import re
from collections.abc import Mapping
from typing import Any

from specstop.errors import MatrixError
from specstop.spectral.spectrum import Floats
from specstop.weights.formats.tensor import FLOATS, Tensor
from specstop.weights.names import plain_key

FACTOR = re.compile(r"(.+)\.lora_A(\.[^.]+)??(\.weight)?")
PEFT_PREFIX = "base_model.model."
NOTE = (
    "These are LoRA weights, analysed as W0 + s·BA. The method was made for training from "
    "scratch, and an adapter seldom reshapes the spectrum."
)
MERGE_FIRST = "merge the adapter with PEFT (merge_and_unload), save that model, and scan it."
# Options of PEFT under which the effective weight is not W₀ + s·BA.
VARIANTS = (
    *("use_dora", "use_qalora", "use_bdlora", "alora_invocation_tokens", "arrow_config"),
    *("kasa_config", "layer_replication", "monteclora_config", "target_parameters"),
)
# The other initialisations subtract from the base, so the published base is not this W₀.
PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal")


def has_factors(tensors: Mapping[str, Tensor]) -> bool:
    return any(".lora_A" in key for key in tensors)


def check_variant(config: Mapping[str, Any]) -> None:
    kind = getattr(config.get("peft_type"), "value", config.get("peft_type", "LORA"))
    init = config.get("init_lora_weights", True)
    variant = next((name for name in VARIANTS if config.get(name)), None)
    if kind != "LORA" or init not in PLAIN_INITS or variant:
        what = variant or (kind if kind != "LORA" else f"init_lora_weights={init}")
        what = "DoRA (use_dora)" if what == "use_dora" else what
        raise MatrixError(
            f"is an adapter of a variant that specstop cannot merge: {what}.", MERGE_FIRST
        )


def merge(
    adapter: Mapping[str, Tensor], base: Mapping[str, Tensor], config: Mapping[str, Any]
) -> dict[str, Tensor]:
    """The base's tensors with the adapter added. `base` is empty where the file holds both."""
    check_variant(config)
    own = {key: tensor for key, tensor in adapter.items() if ".lora_" not in key}
    merged = {PEFT_PREFIX + key: tensor for key, tensor in base.items()} | own
    by_plain_key = {_bare(key): key for key in merged}
    done = set()
    for key in adapter:
        if not (found := FACTOR.fullmatch(key)):
            continue
        module = _bare(found[1])
        if module in done:
            raise MatrixError(f"holds several adapters for {module!r}.", MERGE_FIRST)
        done.add(module)
        base_key = _base_key(f"{module}.weight", by_plain_key)
        up = adapter.get(key.replace(".lora_A", ".lora_B"))
        if base_key is None or up is None:
            raise MatrixError(
                f"adapts {module!r}, but its base weight or its lora_B is missing.",
                "pass --base DIR with the model that the adapter was trained on.",
            )
        # The key stays the base's, so that it lies beside the projections that are not adapted.
        merged[base_key] = _sum(module, merged[base_key], (up, adapter[key]), config)
    return merged


def _bare(key: str) -> str:
    return plain_key(key).rpartition(PEFT_PREFIX)[2]


def _base_key(wanted: str, keys: dict[str, str]) -> str | None:
    """A base saved without its task head has one prefix fewer, such as `transformer.`."""
    if exact := keys.get(wanted) or keys.get(wanted.partition(".")[2]):
        return exact
    longer = [key for bare, key in keys.items() if bare.partition(".")[2] == wanted]
    return longer[0] if len(longer) == 1 else None


def _sum(
    module: str, weight: Tensor, factors: tuple[Tensor, Tensor], config: Mapping[str, Any]
) -> Tensor:
    up, down = factors
    if any(len(t.shape) != 2 or t.dtype not in FLOATS for t in (weight, up, down)):
        # A convolution, or a quantised base: refused with its own cause if it is asked for.
        return weight if len(weight.shape) != 2 or weight.dtype not in FLOATS else down
    rank, shape = down.shape[0], (up.shape[0], down.shape[1])
    # PEFT sets fan_in_fan_out for each layer by its type; only a square leaves it in doubt.
    flipped = bool(config.get("fan_in_fan_out")) if shape[0] == shape[1] else weight.shape != shape
    if up.shape[1] != rank or weight.shape != (shape[::-1] if flipped else shape):
        raise MatrixError(
            f"adapts {module!r} with shape {shape}, but the base has {weight.shape}.",
            "pass --base DIR with the model that the adapter was trained on.",
        )
    patterns = config.get("alpha_pattern") or {}
    alpha = next(
        (value for key, value in patterns.items() if re.match(rf"(.*\.)?({key})$", module)),
        config["lora_alpha"],
    )
    scale = alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)

    def read(rows: range, columns: range) -> Floats:
        outputs, inputs = (columns, rows) if flipped else (rows, columns)
        update = (scale * up.read(outputs, range(rank))) @ down.read(range(rank), inputs)
        block = weight.read(rows, columns)
        block += update.T if flipped else update
        return block

    return Tensor(weight.shape, weight.dtype, read)

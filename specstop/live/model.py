"""A live torch module as a `Model`, so that its matrices are named and sliced like a file's."""

from functools import cache
from typing import Any

from specstop.errors import MatrixError
from specstop.runs.options import ReadOptions
from specstop.spectral.spectrum import Floats, as_matrix
from specstop.weights import lora
from specstop.weights.formats import nesting
from specstop.weights.formats.tensor import Tensor
from specstop.weights.loading import read_config
from specstop.weights.model import Model


def live_model(module: Any, options: ReadOptions) -> Model:
    """Reads parameters directly: `state_dict` would run hooks and gather every shard."""
    if not hasattr(module, "named_parameters"):
        raise MatrixError(f"is a {type(module).__name__}, not a torch module.", "pass the model.")
    parameters = dict(module.named_parameters(remove_duplicate=False))
    if any(_is_flattened(key, parameter) for key, parameter in parameters.items()):
        raise MatrixError(
            "is sharded into flat pieces by FSDP 1 or ZeRO-3, so no process holds a matrix.",
            "use FSDP 2 (fully_shard), or follow the saved checkpoints with `specstop watch`.",
        )
    tensors = nesting.select({k: _tensor(p) for k, p in parameters.items()}, options.within)
    config = read_config(options.config) if options.config else _attribute(module, "config")
    if not lora.has_factors(tensors):
        return Model(tensors, config, options)
    adapters = _attribute(module, "peft_config")
    if len(adapters) != 1:
        raise MatrixError("has LoRA factors, but not one PEFT adapter.", lora.MERGE_FIRST)
    (adapter,) = adapters.values()
    return Model(lora.merge(tensors, {}, vars(adapter)), config, options, notes=(lora.NOTE,))


def _is_flattened(key: str, parameter: Any) -> bool:
    return (
        "_flat_param" in key or hasattr(parameter, "_fsdp_flattened") or hasattr(parameter, "ds_id")
    )


def _attribute(module: Any, name: str) -> dict[str, Any]:
    """A Transformers config or PEFT's adapters, from beneath any wrappers."""
    for inner in module.modules():
        value = getattr(inner, name, None)
        if isinstance(value, dict) and name == "peft_config":
            return value
        if value is not None and hasattr(value, "model_type"):
            found = dict(value.to_dict())
            # The config of a model that was never saved does not name its class yet.
            found["architectures"] = found.get("architectures") or [type(inner).__name__]
            return found
    return {}


def _tensor(parameter: Any) -> Tensor:
    @cache
    def whole() -> Any:
        # Gathering a DTensor is collective: every rank reads, whichever of them decides.
        detached = parameter.detach()
        return detached.full_tensor() if hasattr(detached, "full_tensor") else detached

    def read(rows: range, columns: range) -> Floats:
        if parameter.is_meta:
            raise MatrixError("is on the meta device and has no values.", "materialise it first.")
        return as_matrix(whole()[rows.start : rows.stop, columns.start : columns.stop]).copy()

    return Tensor(tuple(parameter.shape), str(parameter.dtype).removeprefix("torch."), read)

"""A checkpoint's files with every tensor that belongs in a mean. Errors continue "<path> …"."""

import io
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from specstop.errors import CheckpointError
from specstop.options import ReadOptions
from specstop.read.checkpoints.saved import AVERAGED, SHARD, SHARD_INDEX, SavedCheckpoint
from specstop.read.formats import nesting, safetensors, sharded, torch_save
from specstop.read.formats.archive import Archive
from specstop.read.formats.tensor import Files, Tensor, Window, parsing
from specstop.read.formats.torch_save import View, view_of
from specstop.read.formats.unpickler import mapping, unpickle
from specstop.read.weights.loading import read_saved

TRAINER_STATE = re.compile(
    r"(?<![a-z])(opt|optim(i[sz]er)?s?|sched(uler)?s?|scaler|amp|rng|random|loops|callbacks"
    r"|averaging_state|dataloader|sampler)(?![a-z])|Precision",
    re.IGNORECASE,
)
RAW_WEIGHTS = "current_model_state"  # beside which Lightning's state_dict is a mean already


@dataclass(frozen=True)
class WeightFile:
    """A safetensors file or, with a `root`, one that torch.save wrote."""

    name: str
    tensors: Mapping[str, Tensor]
    metadata: dict[str, str] = field(default_factory=dict)
    root: Any = None  # its inert pickle, without the state of the training
    views: dict[str, View] = field(default_factory=dict)
    protocol: int = 2
    notes: tuple[str, ...] = ()


def weight_files(
    saved: SavedCheckpoint, options: ReadOptions, files: Files, flat: bool
) -> list[WeightFile]:
    """With `flat`, one safetensors file of the model alone, whatever the checkpoint's layout."""
    model = read_saved(saved, options, files).tensors
    assert saved.weights
    if not any(tensor.stored for tensor in model.values()):
        raise CheckpointError(
            "is in a format that cannot be averaged, such as a distributed checkpoint or .npz.",
            "save each checkpoint whole, as safetensors or with torch.save.",
        )
    with parsing("a checkpoint"):
        names = [saved.weights.name]
        if names[0].endswith(SHARD_INDEX) or SHARD.search(names[0]):
            names = sharded.shard_names(saved.weights)[0]
        windows = {name: sharded.shard_window(saved.weights.parent, name, files) for name in names}
        found = [_read(name, window, options.within) for name, window in windows.items()]
    if not flat:
        return found
    if found[0].root is None and not options.within:
        model = {key: tensor for file in found for key, tensor in file.tensors.items()}
    return [WeightFile("", model, found[0].metadata, notes=found[0].notes)]


def _read(name: str, file: Window, within: str | None) -> WeightFile:
    if file.read_at(8, 1) == b"{":
        return WeightFile(name, safetensors.read_safetensors(file), safetensors.metadata(file))
    if file.read_at(0, 2) == b"PK":
        archive = Archive(file)
        opened = torch_save.open_zip(archive, str(archive.pickle))
    else:
        opened, _ = torch_save.open_legacy(file)
    root, _ = unpickle(io.BytesIO(opened.pickle))
    notes = _keep_only_weights(root, within)
    views = {"tensor": lone} if (lone := view_of(root)) else nesting.flatten(root, view_of)
    tensors = {key: opened.tensor(view) for key, view in views.items()}
    protocol = opened.pickle[1] if opened.pickle.startswith(b"\x80") else 2
    return WeightFile(name, tensors, {}, root, views, protocol, notes)


def _keep_only_weights(root: Any, within: str | None) -> tuple[str, ...]:
    """Take out the trainer's state, and any second set of weights. Returns what to tell."""
    entries = mapping(root) or {}
    named = {key: value for key, value in entries.items() if type(key) is str}
    sets = [key for key, value in named.items() if nesting.flatten(value, view_of)]
    sets = [key for key in sets if view_of(named[key]) is None and not TRAINER_STATE.search(key)]
    used = re.split(r"[./]", within)[0] if within else None
    if used in sets:
        others = [k for k in sets if k != used and (k in nesting.MODEL_KEYS or AVERAGED.search(k))]
    elif RAW_WEIGHTS in sets:
        used, others = RAW_WEIGHTS, ["state_dict"]
    else:
        others = [key for key in sets if AVERAGED.search(key)]
        others = others if len(others) < len(sets) else []
    for key, value in named.items():
        state = TRAINER_STATE.search(key) and (view_of(value) is None or "rng" in key)
        if key in others or (state and key != used):
            del entries[key]
    if used == RAW_WEIGHTS:  # where Lightning looks when it loads a model
        entries["state_dict"] = entries.pop(RAW_WEIGHTS)
    ours = used or ", ".join(key for key in sets if key not in others)
    return (f"The mean is of {ours}; {', '.join(others)} is left out.",) if others else ()

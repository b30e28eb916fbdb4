"""Takes the optimiser out of a `torch.save` file. All else stays, since a loader may read it."""

import re
from typing import Any

from specstop.read.checkpoints.saved import AVERAGED
from specstop.read.formats import nesting
from specstop.read.formats.torch_save import view_of
from specstop.read.formats.unpickler import attributes, mapping
from specstop.read.limits import NESTING

OPTIMISER_KEY = re.compile(r"(?<![a-z])(optim(i[sz]er)?s?|opt_state)(?![a-z])", re.IGNORECASE)
MOMENTS = re.compile(r"exp_avg|momentum_buffer|square_avg")
OF_LIGHTNING = re.compile(r"loops|callbacks|lr_schedulers|averaging_state|\w*Precision\w*")
RAW_WEIGHTS = "current_model_state"  # beside which Lightning's state_dict is a mean already


def keep_the_model(root: Any, within: str | None) -> tuple[str, ...]:
    """Changes `root`, and returns what to tell. With `within`, rival sets of weights go too."""
    _drop_optimisers(root, set(), 0)
    entries = mapping(root) or {}
    named = {key: value for key, value in entries.items() if type(key) is str}
    for key in filter(
        OF_LIGHTNING.fullmatch, named if "pytorch-lightning_version" in named else ()
    ):
        del entries[key]
    sets = [key for key, value in named.items() if key in entries and _tensors(value)]
    used, others = re.split(r"[./]", within or "")[0], []
    if used in sets:
        others = [k for k in sets if k != used and (k in nesting.MODEL_KEYS or AVERAGED.search(k))]
    elif RAW_WEIGHTS in sets:
        used, others = RAW_WEIGHTS, ["state_dict"]
    for key in others:
        del entries[key]
    if used == RAW_WEIGHTS:  # where Lightning looks when it loads a model
        entries["state_dict"] = entries.pop(RAW_WEIGHTS)
    return (f"The mean is of {used}; {', '.join(others)} is left out.",) if others else ()


def _tensors(node: Any) -> list[str]:
    return [] if view_of(node) else list(nesting.flatten(node, view_of))


def _drop_optimisers(node: Any, seen: set[int], depth: int) -> None:
    if id(node) in seen or depth > NESTING or view_of(node):
        return
    seen.add(id(node))
    if type(node) in (list, tuple):
        for child in node:
            _drop_optimisers(child, seen, depth + 1)
        return
    entries = mapping(node) or attributes(node)
    for key, child in list(entries.items()):
        if key in ("_modules", "_parameters", "_buffers"):
            continue
        if not _is_optimiser(child):
            _drop_optimisers(child, seen, depth + 1)
        if _is_optimiser(child) or _holds_its_tensors(str(key), child):
            del entries[key]


def _is_optimiser(node: Any) -> bool:
    if type(node) in (list, tuple):
        return bool(node) and all(type(each) is not list and _is_optimiser(each) for each in node)
    entries = mapping(node) or attributes(node)
    return "param_groups" in entries or any(map(MOMENTS.search, _tensors(entries.get("state"))))


def _holds_its_tensors(key: str, node: Any) -> bool:
    """For an optimiser that is not torch's. `opt` is more often a model's options."""
    if view_of(node):
        return bool(MOMENTS.search(key) or OPTIMISER_KEY.match(key))
    return bool(OPTIMISER_KEY.search(key) and _tensors(node))

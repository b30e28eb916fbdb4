"""Find the model's weights among everything else that a checkpoint holds."""

import re
import struct
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from typing import Any, TypeVar

from specstop.errors import CheckpointError
from specstop.hints import flag, say
from specstop.read.checkpoints.saved import AVERAGED
from specstop.read.formats.unpickler import Pickled, attributes, mapping
from specstop.read.limits import NESTING, LimitError

T = TypeVar("T")

# Where trainers put the model, best first. Lightning's weight averaging keeps the average under
# `state_dict` and the model under `current_model_state`.
MODEL_KEYS = (
    *("current_model_state", "model", "state_dict", "model_state_dict", "model_state"),
    *("module", "net", "network", "net_state_dict", "weights", "params"),
)
_WORD = r"(?<![a-z])(?:{})(?![a-z])".format
OPTIMISER = re.compile(
    _WORD(r"optim(?:i[sz]ers?)?|opt[._]state|exp_avg|momentum_buffer|square_avg|adamw?")
    + r"|^opt\.(?!(?:model|decoder)\.)",
    re.IGNORECASE,
)
NUMBER_DEPTH = 3


def _children(node: Any) -> Iterator[tuple[Any, Any]]:
    if (entries := mapping(node)) is not None:
        yield from entries.items()
    elif type(node) in (list, tuple):
        yield from enumerate(node)
    elif "_modules" in (state := attributes(node)):  # a whole nn.Module
        for part in ("_parameters", "_buffers", "_modules"):
            yield from (mapping(state.get(part)) or {}).items()
    else:
        yield from state.items()


def every_child(node: Any) -> Iterator[tuple[Any, Any]]:
    """Also what no model's weights lie in: a module's plain attributes, or a call's arguments."""
    for index, (key, child) in enumerate(_children(node)):
        yield key if type(key) in (str, int) else f"#{index}", child
    if type(node) is Pickled:
        yield from (("#args", node.args), ("#state", node.state), ("#elements", node.elements))


def flatten(
    root: Any,
    as_tensor: Callable[[Any], T | None],
    children: Callable[[Any], Iterator[tuple[Any, Any]]] = _children,
) -> dict[str, T]:
    """Every tensor beneath a node, by its dotted path. Shared containers are visited once."""
    found: dict[str, T] = {}
    seen = {id(root)}
    queue = deque([(root, "", 0)])
    while queue:
        node, prefix, depth = queue.popleft()
        if depth > NESTING:
            raise LimitError(f"nests its contents past the limit of {NESTING} levels.")
        for key, child in children(node):
            if type(key) not in (str, int) or type(child) not in (Pickled, dict, list, tuple):
                continue
            path = f"{prefix}{key}"
            if len(path) > 40 * NESTING:
                continue
            if (tensor := as_tensor(child)) is not None:
                found[path] = tensor
            elif id(child) not in seen:
                seen.add(id(child))
                queue.append((child, f"{path}.", depth + 1))
    return found


def model_tensors(
    root: Any, within: str | None, as_tensor: Callable[[Any], T | None]
) -> dict[str, T]:
    """The tensors of the model in a nested file, or of the part that `within` names."""
    if (lone := as_tensor(root)) is not None and not within:
        return {"tensor": lone}
    node, rest, depth = root, within or "", 0
    while rest:
        steps = (
            (str(key), child)
            for key, child in _children(node)
            if type(key) in (str, int) and re.match(rf"{re.escape(str(key))}([./]|$)", rest)
        )
        if (step := next(steps, None)) is None or as_tensor(step[1]) is not None:
            break
        node, rest, depth = step[1], rest[len(step[0]) + 1 :], depth + 1

    tensors = None
    while not rest and depth <= NESTING and (entries := mapping(node)):
        for key in (key for key in MODEL_KEYS if key in entries):
            if inner := flatten(entries[key], as_tensor):
                node, tensors, depth = entries[key], inner, depth + 1
                break
        else:
            break
    if tensors is None:
        tensors = flatten(node, as_tensor)
    chosen = select(tensors, rest, asked=within or "")
    if within and not chosen:
        raise no_such_part(within, flatten(root, as_tensor))
    return dict(chosen)


def select(tensors: Mapping[str, T], prefix: str | None, asked: str = "") -> Mapping[str, T]:
    """The weights under a prefix: no optimiser state, and averages only if nothing else."""
    if OPTIMISER.search(f"{asked or prefix or ''}."):
        raise CheckpointError(
            f"keeps optimiser state, not weights, under {asked or prefix!r}.",
            say("give {} the key of a model.", flag("within")),
        )
    if prefix:
        start = prefix.replace("/", ".") + "."
        tensors = {
            key[len(start) :]: tensor
            for key, tensor in tensors.items()
            if key.replace("/", ".").startswith(start)
        }
    keys = _weight_keys(tuple(tensors))
    return tensors if len(keys) == len(tensors) else {key: tensors[key] for key in keys}


@lru_cache(maxsize=4)  # every checkpoint of a run has the same keys
def _weight_keys(keys: tuple[str, ...]) -> list[str]:
    weights = [key for key in keys if not OPTIMISER.search(key)]
    return [key for key in weights if not AVERAGED.search(key)] or weights


def no_such_part(within: str, tensors: Mapping[str, T]) -> CheckpointError:
    parts = list(dict.fromkeys(key.split(".")[0] for key in tensors))
    return CheckpointError(
        f"holds no weights under {within!r}.",
        say("give {} one of its keys: {}.", flag("within"), ", ".join(parts[:10])),
    )


def numbers(root: Any) -> dict[str, float]:
    """The plain numbers near the top of a checkpoint, such as `epoch`, by dotted path."""
    found: dict[str, float] = {}
    seen = {id(root)}
    queue = deque([(root, "", 1)])
    while queue:
        node, prefix, depth = queue.popleft()
        for key, child in (mapping(node) or {}).items():
            if type(key) is not str or len(key) > 100:
                continue
            if key == "optimizer_history" and type(child) is list and child:
                child = child[-1]  # fairseq counts its updates there
            if key == "pytorch-lightning_version":
                found[key] = 1
            elif (number := _number(child)) is not None:
                found[prefix + key] = number
            elif depth < NUMBER_DEPTH and key not in MODEL_KEYS and id(child) not in seen:
                seen.add(id(child))
                queue.append((child, f"{prefix}{key}.", depth + 1))
    return found


def _number(value: Any) -> float | None:
    if type(value) is Pickled and value.name == "scalar" and len(value.args) == 2:  # NumPy's
        dtype, raw = value.args
        if type(raw) is Pickled and raw.args and type(raw.args[0]) is str:  # bytes, in protocol 2
            raw = raw.args[0].encode("latin1", "replace")
        kind = dtype.args[0] if type(dtype) is Pickled and dtype.args else None
        code = (
            {"i4": "<i", "i8": "<q", "f4": "<f", "f8": "<d"}.get(kind)
            if type(kind) is str
            else None
        )
        if code and type(raw) is bytes and len(raw) == struct.calcsize(code):
            value = struct.unpack(code, raw)[0]
    return value if type(value) in (int, float) and 0 <= value < 2**53 else None

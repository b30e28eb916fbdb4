"""From tensor keys to matrix names such as en.0.s.a.v, by the parts of each key."""

import re
import tomllib
from collections import defaultdict
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

TABLE: dict[str, Any] = tomllib.loads(Path(__file__).with_name("layouts.toml").read_text("utf-8"))
KEYS, STACKS, SUBMODELS = TABLE["keys"], TABLE["stacks"], TABLE["submodels"]
TEXT = r"^(text|llm|language|thinker)(_model)?$"
PEFT_PREFIX = "base_model.model."
NAME = re.compile(r"(en|de)\.\d+\.(s\.)?a\.[qkvo]", re.IGNORECASE)

Parts = tuple[str, ...]
LayerPath = tuple[Parts, int | None, Parts]

# For each module name: the projections that it holds, and whether other layers use the name too.
_MODULES: dict[str, tuple[str, bool]] = {
    **{name: (part, False) for part, names in TABLE["projections"].items() for name in names},
    **{name: (part, True) for part, names in TABLE["common_projections"].items() for name in names},
    **{name: (row["parts"], row.get("common", False)) for name, row in TABLE["fused"].items()},
}


@dataclass(frozen=True)
class Projection:
    """A tensor that holds one or more of the projections of an attention module."""

    key: str
    module: str  # its name in layouts.toml
    parts: str  # q, k, v, o, kv or qkv
    prefix: str | None  # of its matrix names, such as "en.0.s.a"
    output: str | None  # the key of the same attention's O


class _Parsed(NamedTuple):
    key: str
    module: str
    owner: tuple[str, ...]  # the path to the attention module


def plain_key(key: str) -> str:
    """A key without what wrappers such as DDP, torch.compile and PEFT add."""
    parts = (part for part in key.split(".") if part not in KEYS["wrappers"])
    return ".".join(parts).removeprefix(PEFT_PREFIX)


def key_in_base(key: str) -> str:
    """An adapted model's key as its base has it, so that tables of the two can be joined."""
    return plain_key(key) if key.startswith(PEFT_PREFIX) else key


def _parse(key: str) -> _Parsed | None:
    parts = re.split(r"[./]", plain_key(key).lower())
    while parts and parts[-1] in KEYS["weights"]:
        parts.pop()
    for length in (2, 1):
        if (module := ".".join(parts[-length:])) in _MODULES:
            owner = parts[:-length]
            # BERT and ViT keep Q, K and V one level below the module that holds O.
            if len(owner) > 1 and owner[-1] in ("self", "attention") and _attends(owner[-2:-1]):
                owner.pop()
            return _Parsed(key, module, tuple(owner))
    return None


def _attends(parts: list[str] | tuple[str, ...]) -> bool:
    return any(re.search(KEYS["attention"], part) for part in parts)


def _layer(owner: Parts, by_class: bool = False) -> LayerPath:
    """The path before the layer's number, the number, and the path after it.

    With `by_class`, a module may be named after its class and numbered, as in Flax and Keras.
    """
    numbered = []
    for i, part in enumerate(owner):
        if (found := re.fullmatch(r"(\D*?)_?(\d{1,6})", part)) and not _attends([part]):
            word = found[1] or (owner[i - 1] if i else "")
            is_layer = bool(re.search(rf"(^|_)({KEYS['layer']})$", word))
            if is_layer or not found[1]:
                numbered.append((not is_layer, i, int(found[2]), (found[1],) if found[1] else ()))
    for i, part in enumerate(owner if by_class and not numbered else ()):
        if found := re.fullmatch(r"(.+)_(\d{1,6})", part):
            numbered.append((True, i, int(found[2]), (found[1],)))
    if not numbered:
        return owner[:-1], None, owner[-1:]
    _, i, number, word_part = min(numbered)
    return owner[:i] + word_part, number, owner[i + 1 :]


def _counted_through(layers: dict[Parts, LayerPath]) -> dict[Parts, LayerPath]:
    """In a model of stages, such as Swin, each stage numbers its layers from 0."""
    alike: dict[Parts, list[Parts]] = defaultdict(list)
    for owner in layers:
        if all(
            re.search(KEYS["stage"], word) for word, part in pairwise(owner) if part.isdecimal()
        ):
            alike[tuple("" if part.isdecimal() else part for part in owner)].append(owner)
    for owners in alike.values():
        if len({layers[owner][1] for owner in owners}) < len(owners):
            owners.sort(key=lambda owner: [int(part) for part in owner if part.isdecimal()])
            tower = layers[owners[0]][0]
            layers |= {owner: (tower, i, layers[owner][2]) for i, owner in enumerate(owners)}
    return layers


def _named_stack(tower: tuple[str, ...]) -> str | None:
    for part in tower:
        said = [stack for stack in ("en", "de") if re.search(STACKS[stack], part)]
        if len(said) == 1:
            return said[0]
    return None


def _marked_stack(keys: tuple[str, ...]) -> str:
    text = "\n".join(plain_key(key).lower() for key in keys)
    return next((s for s, marker in STACKS["markers"] if re.search(marker, text, re.M)), "en")


def configured_stack(config: dict[str, Any]) -> str | None:
    """Whether the config says that the model's one stack is an encoder or a decoder."""
    for stack, pattern in STACKS["architectures"].items():
        if re.search(pattern, str(config.get("architectures"))):
            return str(stack)
    known: str | None = model_row(config).get("stack")
    return "de" if config.get("is_decoder") is True else known


def model_row(config: dict[str, Any]) -> dict[str, Any]:
    row: dict[str, Any] = TABLE["models"].get(str(config.get("model_type")).lower(), {})
    return row


def submodel_of(key: str) -> str | None:
    """Whether a tensor lies in the tower for images or for sound."""
    parts = re.split(r"[./]", key.lower())
    return next(
        (kind for kind, (_, mark) in SUBMODELS.items() if any(re.search(mark, p) for p in parts)),
        None,
    )


def own_config(config: dict[str, Any], key: str, depth: int = 4) -> dict[str, Any]:
    """The config of the sub-model that holds a tensor. One with no type has its parent's."""
    nested = {
        name.removesuffix("_config"): value
        for name, value in config.items()
        if isinstance(value, dict) and value
    }
    kind, parts = submodel_of(key), re.split(r"[./]", key.lower())
    sized = [
        name
        for name, value in nested.items()
        if "model_type" in value or {*TABLE["config"]["heads"]} & {*value}
    ]
    names = [name for name in sized if name in parts or f"{name}_model" in parts]
    names += [name for name in sized if re.search(SUBMODELS[kind][0] if kind else TEXT, name)]
    if not (names and depth):
        return config
    inner = nested[names[0]]
    return own_config(
        inner | {"model_type": inner.get("model_type") or config.get("model_type")}, key, depth - 1
    )


@lru_cache(maxsize=8)
def projections(keys: tuple[str, ...], stack: str | None = None) -> dict[str, Projection]:
    """The attention projections among a model's keys. `stack` is `configured_stack`."""
    modules: dict[tuple[str, ...], list[_Parsed]] = defaultdict(list)
    for parsed in filter(None, map(_parse, keys)):
        modules[parsed.owner].append(parsed)
    marked = [
        plain_key(key).lower().split(".")
        for key in keys
        if re.search(KEYS["recurrent"], key.lower())
    ]
    recurrent = {tuple(parts[:-up]) for parts in marked for up in (1, 2)}
    for owner, members in list(modules.items()):
        held = [_MODULES[member.module] for member in members]
        certain = any(not common for _, common in held)
        if (
            owner in recurrent
            or "linear_attn" in owner
            or not (
                certain or _attends(owner[-1:]) or {"q", "k", "v"} <= {part for part, _ in held}
            )
        ):
            del modules[owner]

    layers = _counted_through(
        {owner: _layer(owner, own[0].key.endswith("kernel")) for owner, own in modules.items()}
    )
    siblings: dict[tuple[Any, ...], int] = defaultdict(int)
    for tower, number, _ in layers.values():
        siblings[tower, number] += 1

    def is_cross(owner: tuple[str, ...]) -> bool:
        tower, number, rest = layers[owner]
        beside = siblings[tower, number] > 1
        return any(
            re.search(KEYS["cross"], part)
            or (beside and re.search(KEYS["cross_beside_self"], part))
            for part in rest
        )

    # An attention outside the numbered layers, such as a pooling head, gets no name.
    layered = any(number is not None for _, number, _ in layers.values())
    named = [owner for owner in modules if layers[owner][1] is not None or not layered]
    towers = {layers[owner][0] for owner in named}
    with_cross = {layers[owner][0] for owner in named if is_cross(owner)}
    # Beside a tower for images or sound, the keys of that tower must not decide the other's stack.
    beside = {tower for tower in towers if not submodel_of(".".join(tower))}
    beside = beside if beside != towers else set()
    has_head = any(re.search(r"(^|\.)(lm_head|embed_tokens|wte)\.", key) for key in keys if beside)
    stacks = {
        tower: ("de" if stack == "de" and len(towers) == 1 else _named_stack(tower))
        or (
            "de"
            if tower in with_cross or (tower in beside and has_head)
            else stack or _marked_stack(keys)
        )
        for tower in towers
    }

    found = {}
    for owner, members in modules.items():
        tower, number, _ = layers[owner]
        kind = "a" if is_cross(owner) else "s.a"
        prefix = f"{stacks[tower]}.{number or 0}.{kind}" if owner in named else None
        held_by = {_MODULES[member.module][0]: member.key for member in members}
        for key, module, _ in members:
            parts = _MODULES[module][0]
            if parts == "qkv" and module == "c_attn" and "q" in held_by:
                parts = "kv"  # GPT-2's cross-attention
            found[key] = Projection(key, module, parts, prefix, held_by.get("o"))
    return found


def layer_of(key: str) -> int | None:
    """The number of the layer that holds a tensor."""
    return _layer(tuple(re.split(r"[./]", plain_key(key).lower())), key.endswith("kernel"))[1]

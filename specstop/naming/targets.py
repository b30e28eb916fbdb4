"""Which matrices a --matrix request means. The same for checkpoints, logs and live models."""

import difflib
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from specstop.errors import CheckpointError, MatrixError, SpecstopError
from specstop.hints import flag, say
from specstop.naming.keys import NAME, plain_key, submodel_of
from specstop.spectral.spectrum import Shape

EVERY_QKV = ("*.a.q", "*.a.k", "*.a.v")
LISTED = 12


@dataclass(frozen=True)
class MatrixInfo:
    """The matrix that was read: `slice` is its place in a fused tensor."""

    name: str
    key: str
    shape: Shape
    slice: str | None = None
    assumed: str | None = None
    dtype: str = ""


@dataclass(frozen=True)
class Target:
    """One matrix that a model offers."""

    key: str
    part: str = ""  # q, k or v of a fused tensor, or "all"
    name: str | None = None
    shape: Shape = ()  # of the whole tensor
    ambiguous: bool = False  # another tensor has the same name
    trains: bool | None = field(default=None, compare=False)

    @property
    def label(self) -> str:
        """What to call it, such that --matrix finds it again."""
        return self.name if self.name and not self.ambiguous else self.raw

    def order(self) -> tuple[bool, bool, int, bool, int]:
        """Named matrices first, from the encoder's first layer on."""
        if not self.name or not NAME.fullmatch(self.name):
            return True, False, 0, False, 0
        stack, layer, *kind, part = self.name.lower().split(".")
        return False, stack == "de", int(layer), len(kind) == 1, "qkvo".index(part)

    @property
    def raw(self) -> str:
        """How to ask for it by key."""
        return f"{self.key}:{self.part}" if self.part else self.key

    @cached_property
    def identity(self) -> str:
        return plain_key(self.key) + (f":{self.part}" if self.part else "")


def is_pattern(request: str | None) -> bool:
    return request is not None and "*" in request


def default(offered: Sequence[Target]) -> Target:
    """The V of the first self-attention in the part that trains, as far as that can be told."""
    named = sorted((t for t in offered if t.name and ".s.a." in t.name), key=Target.order)
    trained = [target for target in named if target.trains]
    pool = trained or named
    # Beside a language model, a tower for images or sound is most often frozen.
    if any(str(target.name).startswith("de.") for target in pool):
        pool = [target for target in pool if not submodel_of(target.key)] or pool
    names = [str(target.name) for target in pool]
    stack = names[0][:3] if names else "en."
    first = next((name for name in names if name.startswith(stack) and name.endswith("v")), None)
    first = first or (names[0] if trained else f"{stack}0.s.a.v")
    same = [target for target in pool if target.name == first]
    narrowed = len(same) == 1 and len(pool) < len(named)
    return same[0] if narrowed else choose(first, offered)


def choose(request: str | None, offered: Sequence[Target]) -> Target:
    """The one matrix meant by a name or key, or by nothing. Errors continue "<source> …"."""
    if request is None:
        return default(offered)
    found = [target for target in offered if target.name == request.lower()]
    ambiguous = any(target.ambiguous for target in found)
    key, part = _split(request)
    if not found:
        found = [t for t in offered if t.key == key and _is_part(t, part)] or [
            t for t in offered if plain_key(t.key) == plain_key(key) and _is_part(t, part)
        ]
    if len(found) > 1 or ambiguous:
        raise MatrixError(
            f"has several matrices that could be {request}, so the choice is ambiguous:\n"
            + _listing([target.raw for target in found]),
            say("pass the key of the one you mean as {}.", flag("matrix", "KEY")),
        )
    if not found and part and any(target.key == key for target in offered):
        raise MatrixError(
            f"has {key!r}, but it is not known to be a fused tensor that holds {part.upper()}.",
            say(
                "pass the key alone, or say how it is fused with {}.",
                flag("layout", "stacked|per-head"),
            ),
        )
    if not found:
        raise _unknown(request, offered)
    return found[0]


def match(requests: Sequence[str], offered: Sequence[Target]) -> list[Target]:
    """Every matrix meant by some of these patterns, names or keys, in the model's order."""
    chosen: set[Target] = set()
    for request in requests:
        if not is_pattern(request):
            chosen.add(choose(request, offered))
            continue
        key, part = _split(request)
        by_name, by_key = _glob(request.lower()), _glob(key)
        chosen.update(
            [t for t in offered if t.name and by_name.fullmatch(t.name)]
            or [
                t
                for t in offered
                if (by_key.fullmatch(t.key) or by_key.fullmatch(plain_key(t.key)))
                and _is_part(t, part)
                and (t.name or len(t.shape) == 2)
            ]
        )
    if not chosen:
        raise _unknown("of Q, K or V" if requests == EVERY_QKV else " or ".join(requests), offered)
    return [target for target in offered if target in chosen]


def _glob(pattern: str) -> re.Pattern[str]:
    return re.compile(".*".join(map(re.escape, re.split(r"\*+", pattern))))


def _split(request: str) -> tuple[str, str]:
    found = re.fullmatch(r"(.+):(q|k|v|all)", request, re.IGNORECASE)
    return (found[1], found[2].lower()) if found else (request, "")


def _is_part(target: Target, part: str) -> bool:
    """A fused tensor's key alone means its V, and `:all` of an ordinary tensor means itself."""
    return target.part in {"": ("", "v"), "all": ("", "all")}.get(part, (part,))


def _unknown(request: str, offered: Sequence[Target]) -> SpecstopError:
    names = list(dict.fromkeys(target.name for target in offered if target.name))
    flat = {target.key: target.shape for target in offered if len(target.shape) == 2}
    if names:
        like_name = NAME.fullmatch(request) or len(request) < 16
        known = names if like_name else [*names, *flat]
        nearest = difflib.get_close_matches(request.lower() if like_name else request, known, 5, 0)
        return MatrixError(
            f"has no matrix {request}. The nearest are: {', '.join(nearest)}.",
            say("pass one as {}; `specstop matrices` lists them all.", flag("matrix")),
        )
    if not flat:
        return CheckpointError(
            f"has no matrix {request}, and no 2-D weights at all.",
            say(
                "point specstop at the model's weights, or pick them with {} or {}.",
                flag("glob"),
                flag("within"),
            ),
        )
    return MatrixError(
        f"has no matrix {request}, and no key that specstop knows as attention. "
        "Its 2-D tensors are:\n"
        + _listing([f"{key}  {rows}×{columns}" for key, (rows, columns) in flat.items()]),
        say("pass the key of one as {}.", flag("matrix", "KEY")),
    )


def _listing(lines: list[str]) -> str:
    more = [f"and {len(lines) - LISTED} more: see `specstop matrices --all`"] * (
        len(lines) > LISTED
    )
    return "\n".join(f"  {line}" for line in lines[:LISTED] + more)

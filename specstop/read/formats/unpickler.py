"""Read a pickle without importing or calling anything that it names.

Every global, and everything built from one, becomes an inert record. The base is the pure-Python
unpickler: the C one sizes its memo by an index in the file, so nine bytes can cost it 467 MB.
"""

import io
import pickle
import struct
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, NamedTuple

from specstop.read.limits import PICKLE_OPCODES, LimitError


class Global(NamedTuple):
    module: str
    name: str


class Pickled:
    """What a pickle would have made by calling `maker(*args)`, with all it then did to that."""

    __slots__ = ("args", "elements", "items", "maker", "new", "state")

    def __init__(self, maker: Any, args: Any = (), new: bool = False) -> None:
        self.maker, self.new = maker, new  # with `new`, by `maker.__new__` and not by a call
        self.args = args if type(args) is tuple else ()
        self.state: Any = None
        self.items: dict[Any, Any] | None = None
        self.elements: list[Any] | None = None

    @property
    def name(self) -> str:
        return self.maker.name if type(self.maker) is Global else ""

    def __setitem__(self, key: Any, value: Any) -> None:
        if self.items is None:
            self.items = {}
        self.items[key] = value

    def extend(self, values: list[Any]) -> None:
        if self.elements is None:
            self.elements = []
        self.elements.extend(values)

    def append(self, value: Any) -> None:
        self.extend([value])


NUMBERS = {
    ord(code): struct.Struct(form)
    for code, form in zip("KMJG", ("B", "<H", "<i", ">d"), strict=True)
}
PERSISTENT = Global("", "persistent id")


def _key(key: Any) -> Any:
    """Hashing a nested tuple can overflow the C stack or take for ever: a record stands in."""
    plain = type(key) is str or (type(key) is int and abs(key) < 2**60)
    return key if plain else Pickled(None, (key,))


class Slot(NamedTuple):
    """A plain number in a dict, and the bytes of the pickle that give it."""

    start: int
    end: int
    owner: Any
    key: str


class _Inert(pickle._Unpickler):
    stack: list[Any]
    metastack: list[list[Any]]
    dispatch: ClassVar[dict[int, Callable[[Any], None]]] = dict(pickle._Unpickler.dispatch)
    pop_mark: Callable[[], list[Any]]

    def run(self, stream: io.BytesIO) -> Any:
        # Reading straight from memory bounds every length by the data and ignores frames.
        self.read, self.readline = stream.read, stream.readline
        self.metastack, self.stack = [], []
        self.append = self.stack.append
        self.proto = 0
        self.persistent_ids: list[Any] = []
        self.tell = stream.tell
        self.slots: list[Slot] = []
        self._numbers: dict[tuple[int, int], tuple[int, int, Any]] = {}
        read, dispatch = self.read, self.dispatch
        for _ in range(PICKLE_OPCODES):
            code = read(1)
            if code == pickle.STOP:
                return self.stack.pop()
            if not code:
                raise EOFError("the pickle ends early")
            if (step := dispatch.get(code[0])) is None:
                raise pickle.UnpicklingError(f"{code!r} is not a pickle instruction")
            step(self)
        raise LimitError(f"holds a pickle past the limit of {PICKLE_OPCODES:,} instructions.")

    def find_class(self, module: str, name: str) -> Any:
        return Global(module, name)

    def persistent_load(self, pid: Any) -> Pickled:
        self.persistent_ids.append(pid)
        return Pickled(PERSISTENT, (pid,))

    def get_extension(self, code: int) -> None:
        self.append(Global("", f"extension {code}"))

    def _instantiate(self, maker: Any, args: list[Any]) -> None:
        self.append(Pickled(maker, tuple(args)))

    def _call(self, new: bool = False) -> None:
        args = self.stack.pop()
        self.stack[-1] = Pickled(self.stack[-1], args, new)

    def _call_with_keywords(self) -> None:
        self.stack.pop()
        self._call(new=True)

    def _build(self) -> None:
        state = self.stack.pop()
        if type(self.stack[-1]) is Pickled:
            self.stack[-1].state = state

    def _set_item(self) -> None:
        self._note(self.stack, len(self.stack) - 1, self.stack[-3])
        value, key = self.stack.pop(), self.stack.pop()
        self._fill([key, value])

    def _set_items(self) -> None:
        flat = self.pop_mark()
        for index in range(1, len(flat), 2):
            self._note(flat, index, self.stack[-1])
        self._fill(flat)

    def _number(self, code: int) -> None:
        """One that follows text may be a dict's value, so its place is remembered."""
        form, stack = NUMBERS[code], self.stack
        (value,) = form.unpack(self.read(form.size))
        if stack and type(stack[-1]) is str:
            end = self.tell()
            self._numbers[id(stack), len(stack)] = end - form.size - 1, end, stack
        stack.append(value)

    def _note(self, stack: list[Any], index: int, owner: Any) -> None:
        found = self._numbers.pop((id(stack), index), None)
        if found and type(stack[index]) in (int, float) and type(stack[index - 1]) is str:
            self.slots.append(Slot(found[0], found[1], owner, stack[index - 1]))

    def _dict(self) -> None:
        flat = self.pop_mark()
        self.append({})
        self._fill(flat)

    def _fill(self, flat: list[Any]) -> None:
        target = self.stack[-1]
        for key, value in zip(flat[::2], flat[1::2], strict=True):
            target[_key(key)] = value

    def _set(self) -> None:
        self.append(Pickled(Global("builtins", "set"), ([],)))  # its members are not hashed

    def _add_to_set(self) -> None:
        members = self.pop_mark()
        self.stack[-1].args[0].extend(members)

    def _frozenset(self) -> None:
        members = self.pop_mark()
        self.append(Pickled(Global("builtins", "frozenset"), (members,)))

    def _frame(self) -> None:
        self.read(8)

    def _bytearray(self) -> None:
        self.append(self.read(struct.unpack("<Q", self.read(8))[0]))

    def _get(self) -> None:
        self.append(self.memo[_key(int(self.readline()))])  # type: ignore[attr-defined]

    def _put(self) -> None:
        self.memo[_key(int(self.readline()))] = self.stack[-1]  # type: ignore[attr-defined]

    dispatch.update(
        {
            pickle.REDUCE[0]: _call,
            pickle.NEWOBJ[0]: partial(_call, new=True),
            pickle.EMPTY_SET[0]: _set,
            pickle.NEWOBJ_EX[0]: _call_with_keywords,
            pickle.BUILD[0]: _build,
            pickle.SETITEM[0]: _set_item,
            pickle.SETITEMS[0]: _set_items,
            pickle.DICT[0]: _dict,
            pickle.ADDITEMS[0]: _add_to_set,
            pickle.FROZENSET[0]: _frozenset,
            pickle.FRAME[0]: _frame,
            pickle.BYTEARRAY8[0]: _bytearray,
            pickle.GET[0]: _get,
            pickle.PUT[0]: _put,
        }
    )


_Inert.dispatch.update({code: partial(_Inert._number, code=code) for code in NUMBERS})


def unpickle(stream: io.BytesIO) -> tuple[Any, list[Any]]:
    """The next pickle in a stream, and the persistent ids in it."""
    unpickler = _Inert(stream, encoding="latin1")
    return unpickler.run(stream), unpickler.persistent_ids


def unpickle_with_slots(data: bytes) -> tuple[Any, list[Slot]]:
    unpickler = _Inert(stream := io.BytesIO(data), encoding="latin1")
    return unpickler.run(stream), sorted(unpickler.slots, key=lambda slot: slot.start)


def mapping(value: Any) -> dict[Any, Any] | None:
    """The entries of a dict or of a pickled subclass of dict."""
    if type(value) is dict:
        return value
    if type(value) is not Pickled:
        return None
    if value.items is not None:
        return value.items
    if value.name == "_reconstructor" and value.args and type(value.args[-1]) is dict:
        return value.args[-1]  # protocols 0 and 1
    if value.name == "OrderedDict":  # Python 2 passed the pairs as an argument
        return {_key(key): item for key, item in (value.args[0] if value.args else ())}
    return None


def attributes(value: Any) -> dict[Any, Any]:
    """The attributes of a pickled object."""
    state = value.state if type(value) is Pickled else None
    if type(state) is tuple and len(state) == 2:  # a class with __slots__
        state = state[0] or state[1]
    return mapping(state) or {}

"""The pickles of one run differ in a few numbers, such as the epoch. One is parsed for them all."""

import pickle
import threading
from typing import Any

from specstop.read.formats import nesting
from specstop.read.formats.unpickler import NUMBERS, unpickle_with_slots

# After one of these, a number may have a second use, as in a tensor's shape.
REUSES = pickle.PUT + pickle.BINPUT + pickle.LONG_BINPUT + pickle.MEMOIZE + pickle.DUP + pickle.POP


class Template:
    """A parsed pickle, and the bytes between the numbers in its dicts."""

    def __init__(self, data: bytes) -> None:
        self.root, slots = unpickle_with_slots(data)
        self._slots = [slot for slot in slots if data[slot.end] not in REUSES]
        edges = [0, *(edge for slot in self._slots for edge in slot[:2]), len(data)]
        self._between = [
            data[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True)
        ]
        self._lock = threading.Lock()

    def numbers_of(self, data: bytes) -> dict[str, float] | None:
        """The plain numbers of another pickle, or None if anything else in it differs."""
        at, values = 0, list[Any]()
        for fixed in self._between[:-1]:
            if not data.startswith(fixed, at):
                return None
            at += len(fixed) + 1
            form = NUMBERS.get(data[at - 1]) if at <= len(data) else None
            if form is None or at + form.size > len(data):
                return None
            values += form.unpack_from(data, at)
            at += form.size
        if data[at:] != self._between[-1]:
            return None
        with self._lock:
            for slot, value in zip(self._slots, values, strict=True):
                slot.owner[slot.key] = value
            return nesting.numbers(self.root)

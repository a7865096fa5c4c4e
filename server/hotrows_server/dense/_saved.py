"""This module detects changes to the arrays that a backward pass will read.

An array is copied just before its buffer could change, and is compared with that copy later. A
write counter, as torch uses, would miss writes by other libraries, and would reject harmless writes
to other parts of the buffer.
"""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING, Any
from weakref import WeakSet, WeakValueDictionary

if TYPE_CHECKING:
    from hotrows_server.dense._array import Array

# These are the saved arrays that have not been copied yet, by the id of their buffer. They keep the
# buffer alive, so the id stays valid.
_uncopied: WeakValueDictionary[int, WeakSet[SavedArray]] = WeakValueDictionary()
_lock = threading.Lock()


class SavedArray:
    """A `SavedArray` holds an array whose values must not change while this object lives."""

    def __init__(self, array: Array) -> None:
        self.array = array
        self._original: Array | None = None
        buffer = array._view[0]
        if buffer.shared:  # Another library may write to it at any time.
            self._original = array.copy()
            return
        with _lock:
            self._group = _uncopied.setdefault(id(buffer), WeakSet())
            self._group.add(self)

    def has_changed(self) -> bool:
        now, original = self.array, self._original
        if original is None or not now.size:
            return False
        both_nan = (now != now) & (original != original)
        return not ((now == original) | both_nan).min()


def before_write(buffer: Any) -> None:
    """Call this before a buffer is written to or is exported to another library."""
    if id(buffer) in _uncopied:
        with _lock:
            for saved in _uncopied.get(id(buffer), ()):
                saved._original = saved.array.copy()
            _uncopied.pop(id(buffer), None)

"""A cache that is bounded by the size of its values, and not by their number."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class BoundedCache(Generic[T]):
    """A thread-safe LRU cache. Threads that miss the same key at once each make the value."""

    def __init__(self, capacity: int, size_of: Callable[[T], int]) -> None:
        self._room = capacity
        self._size_of = size_of
        self._values: OrderedDict[str, T] = OrderedDict()
        self._lock = threading.Lock()

    def clear(self) -> None:
        with self._lock:
            self._room += sum(map(self._size_of, self._values.values()))
            self._values.clear()

    def get(self, key: str, make: Callable[[], T]) -> T:
        with self._lock:
            if key in self._values:
                self._values.move_to_end(key)
                return self._values[key]
        value = make()
        with self._lock:
            if key not in self._values:
                self._values[key] = value
                self._room -= self._size_of(value)
            while self._room < 0:
                self._room += self._size_of(self._values.popitem(last=False)[1])
        return value

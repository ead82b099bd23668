"""Stored responses. They live in the server's memory, and each key sees only its own."""

import reprlib
import secrets
import sys
import threading
from collections import Counter, OrderedDict, defaultdict
from dataclasses import dataclass
from functools import cached_property

from octavo.server.errors import ApiError

_ENTRY_BYTES = 1024
"""More than a response's id, its record and its place in the table take."""


def new_response_id() -> str:
    return f"resp_{secrets.token_hex(16)}"


def item_id(prefix: str, response_id: str, index: int) -> str:
    """The id of an output item, which says where in the store the item is."""
    return f"{prefix}_{response_id.removeprefix('resp_')}{index:04x}"


@dataclass(frozen=True)
class Stored:
    """A response and its items, as JSON. It has its whole history, and so outlives earlier ones."""

    response: bytes
    inputs: list[bytes]
    outputs: list[bytes]

    @cached_property
    def size(self) -> int:
        held = self.response, self.inputs, self.outputs, *self.inputs, *self.outputs
        return _ENTRY_BYTES + sum(map(sys.getsizeof, held))


class ResponseStore:
    """Responses within a budget of bytes. Any thread may call it.

    Room is made by the tenant that holds the most, least recently used first. So a busy tenant
    cannot push out one that keeps within an even share.
    """

    def __init__(self, budget: int) -> None:
        self._budget = budget
        self._lock = threading.RLock()
        self._held: defaultdict[int, OrderedDict[str, Stored]] = defaultdict(OrderedDict)
        self._sizes: Counter[int] = Counter()

    def put(self, tenant: int, response_id: str, stored: Stored) -> bool:
        """Store a response, and return whether there was room."""
        if stored.size > self._budget:
            return False
        with self._lock:
            self._held[tenant][response_id] = stored
            self._sizes[tenant] += stored.size
            while self._sizes.total() > self._budget:
                ((largest, _),) = self._sizes.most_common(1)
                self.delete(largest, next(iter(self._held[largest])))
            return response_id in self._held[tenant]

    def get(self, tenant: int, response_id: str, field: str | None = None) -> Stored:
        """A response of this tenant's. `field` is the request field that named it."""
        with self._lock:
            if response_id not in self._held[tenant]:
                raise _not_found(response_id, field)
            self._held[tenant].move_to_end(response_id)
            return self._held[tenant][response_id]

    def item(self, tenant: int, name: str) -> bytes:
        """The output item whose `item_id` is `name`."""
        digits = name.partition("_")[2]
        try:
            return self.get(tenant, f"resp_{digits[:32]}").outputs[int(digits[32:], 16)]
        except (ApiError, IndexError, ValueError):
            raise _not_found(name, "input") from None

    def delete(self, tenant: int, response_id: str) -> None:
        with self._lock:
            self._sizes[tenant] -= self.get(tenant, response_id).size
            del self._held[tenant][response_id]


def _not_found(name: str, field: str | None) -> ApiError:
    message = (
        f"{reprlib.repr(name)} is not found. The server keeps responses until it restarts or needs "
        f"the room (max_stored_bytes); send the whole history as input"
    )
    if field == "previous_response_id":  # As at OpenAI. Clients then send the history again.
        return ApiError(400, message, field, "previous_response_not_found")
    return ApiError(404, message, field)

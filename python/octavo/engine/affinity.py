"""Choosing a request's replica: the one that has its prefix, unless that is crowded."""

from array import array
from collections import OrderedDict
from collections.abc import Mapping

from octavo.core.messages import Request

_STRIDE = 64  # Tokens between the prefixes that are remembered.
_MAX_PREFIXES = 1 << 16
# A replica keeps its prefixes while it has at most this many more sequences than the idlest.
_SLACK, _SLACK_RATIO = 4, 0.25


class Affinity:
    """The replica that last got each prefix, by hash: a collision costs only speed."""

    def __init__(self) -> None:
        self._owners: OrderedDict[int, int] = OrderedDict()

    def choose(self, request: Request, loads: Mapping[int, int]) -> int:
        """One of the replicas in `loads`, which says how many sequences each has."""
        keys = _prefix_keys(request)
        idlest = min(loads, key=loads.__getitem__)
        most = loads[idlest] * (1 + _SLACK_RATIO) + _SLACK
        owners = (self._owners[key] for key in reversed(keys) if key in self._owners)
        replica = next((i for i in owners if i in loads and loads[i] <= most), idlest)
        for key in reversed(keys):
            self._owners[key] = replica
            self._owners.move_to_end(key)
        while len(self._owners) > _MAX_PREFIXES:
            self._owners.popitem(last=False)
        return replica


def _prefix_keys(request: Request) -> list[int]:
    """Hashes of the prompt's prefixes, shortest first."""
    parts = request.adapter, request.source, *request.media[:1]
    key = hash((request.cache_salt, *(part and part.digest for part in parts)))
    starts = range(0, len(request.prompt) - _STRIDE + 1, _STRIDE)
    pieces = (array("i", request.prompt[start : start + _STRIDE]).tobytes() for start in starts)
    return [key := hash((key, piece)) for piece in pieces]

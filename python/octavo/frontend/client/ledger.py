"""The open requests of one engine: how far each has come, and which of them may have killed it.

A death says nothing of its cause, so every request in the engine is charged with it. A request that
kills the engine does so again where it resumes, so one that gains a few more tokens is cleared.

| A request that is not yet cleared, and            | Resumes                                      |
|---------------------------------------------------|----------------------------------------------|
| has seen one death                                | with all the others                          |
| has seen more                                     | in its turn, beside those already cleared    |
| had seen more than any other in the engine        | first and alone; it fails if the engine dies |
"""

from dataclasses import dataclass

from msgspec.structs import replace

from octavo.core.messages import Delta, Request

CLEARING_TOKENS = 16
"""The tokens for each sample by which a request shows that it did not cause a death."""
_CLEARED_FOR_A_PLACE = 8  # Trials widen as suspects are cleared, so that a long queue takes little.


@dataclass(eq=False)
class _Entry:
    """An open request."""

    request: Request
    samples: dict[int, list[int]]
    """The tokens so far of each sample that has not ended."""
    deaths: int = 0
    """The deaths that it has seen since it was last cleared."""
    tokens_to_clear: int = 0
    accused: bool = False

    @property
    def is_suspect(self) -> bool:
        return self.accused or self.deaths > 1

    def resumed(self) -> Request:
        progress = tuple(map(self.samples.get, range(len(self.request.seeds))))
        if all(tokens == [] for tokens in progress):
            return self.request
        return replace(self.request, progress=tuple(each and list(each) for each in progress))


class Ledger:
    """The requests that are in an engine, and those held back from it. Not thread-safe."""

    def __init__(self) -> None:
        self._held: dict[str, _Entry] = {}
        self._sent: dict[str, _Entry] = {}
        self._on_trial: set[_Entry] = set()
        self._cleared = 0

    @property
    def holds_back(self) -> bool:
        """Whether a new request would have to wait."""
        return bool(self._held) or self._isolates

    @property
    def held_sequences(self) -> int:
        return sum(len(entry.samples) for entry in self._held.values())

    def add(self, request: Request) -> None:
        self._held[request.id] = _Entry(request, {i: [] for i in range(len(request.seeds))})

    def release(self) -> list[Request]:
        """The requests to send to the engine now."""
        released = []
        while self._held and not self._isolates:
            request_id, entry = next(iter(self._held.items()))
            if entry.is_suspect:
                if len(self._on_trial) > self._cleared // _CLEARED_FOR_A_PLACE:
                    break
                self._on_trial.add(entry)
            self._sent[request_id] = self._held.pop(request_id)
            released.append(entry.resumed())
        return released

    def record(self, delta: Delta) -> None:
        entry = self._sent.get(delta.request_id)
        if entry is None or delta.index not in entry.samples:
            return
        entry.samples[delta.index] += delta.tokens
        entry.tokens_to_clear -= len(delta.tokens)
        if entry.deaths and entry.tokens_to_clear <= 0:
            self._clear(entry)
        if delta.finish_reason:
            self.end(delta.request_id, delta.index)

    def end(self, request_id: str, index: int | None) -> None:
        """Forget one sample of a request, or all of them."""
        entries = self._sent if request_id in self._sent else self._held
        if entry := entries.get(request_id):
            if index is not None:
                entry.samples.pop(index, None)
            if index is None or not entry.samples:
                self._clear(entries.pop(request_id))

    def on_death(self) -> str | None:
        """Take back all that was in the engine. Returns the id of the culprit, once it is known."""
        present, self._sent = self._sent, {}
        self._on_trial, self._cleared = set(), 0
        if culprit := next((name for name, entry in present.items() if entry.accused), None):
            for entry in self._held.values():
                entry.deaths = min(entry.deaths, 1)
            return culprit
        for entry in present.values():
            entry.deaths += 1
            entry.tokens_to_clear = CLEARING_TOKENS * len(entry.samples)
        most = max((entry.deaths for entry in present.values()), default=0)
        if len(likeliest := [entry for entry in present.values() if entry.deaths == most]) == 1:
            likeliest[0].accused = True
        entries = (present | self._held).items()
        self._held = dict(sorted(entries, key=lambda each: (not each[1].accused, -each[1].deaths)))
        return None

    @property
    def _isolates(self) -> bool:
        return any(entry.accused for entry in self._on_trial)

    def _clear(self, entry: _Entry) -> None:
        entry.deaths, entry.accused = 0, False
        self._cleared += entry in self._on_trial
        self._on_trial.discard(entry)

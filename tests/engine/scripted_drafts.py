"""Drafts that a test chooses, whatever they cost."""

from octavo.engine.features.drafts import Drafter


def script_drafts(monkeypatch, choose):
    """`choose(sequence)` gives the next step's drafts. A draft model takes only their number."""

    class Scripted(Drafter):
        def choose(self, *_):
            return True

        def draft(self, sequence, state, cache, most, *_):
            left = sequence.request.max_tokens - sequence.generated - 1
            tokens = choose(sequence)[: min(most, left)]
            if state.fresh or not cache.reserve_drafts(state, len(sequence.tokens), len(tokens)):
                return []
            state.drafts = len(tokens)
            return [] if self._speculation.model else tokens

        def record(self, sequence, state, accepted):
            self.drafted, self.accepted = self.drafted + state.drafts, self.accepted + accepted
            state.drafts = 0

    monkeypatch.setattr("octavo.engine.engine.Drafter", Scripted)

"""Prompt lookup: drafting tokens by finding a sequence's ending earlier in the sequence."""


class NgramLookup:
    """One sequence's n-gram drafts. They need no model, so the scheduler makes them itself, and a
    grammar can see them in time to build their masks.
    """

    def __init__(self, sizes: range) -> None:
        self._sizes = sizes  # Longest first.
        self._text = ""  # A character for each token, for `str.rfind` to search.

    def propose(self, tokens: list[int], count: int) -> list[int]:
        """What followed the latest occurrence of the longest ending that has occurred before."""
        self._text = text = self._text + "".join(map(chr, tokens[len(self._text) :]))
        for size in self._sizes:
            if (start := text.rfind(text[-size:], 0, -1)) >= 0:
                following = tokens[start + size : start + size + count]
                return (following * count)[:count]  # If they reach the end, they are a cycle.
        return []

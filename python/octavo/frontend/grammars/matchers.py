"""A compiled grammar, and each sequence's place in it."""

from textwrap import shorten

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from octavo.engine.grammars import GrammarError

_LIMITS = LLParserLimits(verbose_errors=False)
_LEXER_FULL = "lexer error"


class CompiledGrammar:
    """A grammar compiled for a vocabulary, from which each sequence starts a matcher.

    The matchers share one lexer, which keeps each state that any mask has met. An ambiguous regex
    fills that to its limit, about 90 MB, and then every matcher fails.
    """

    def __init__(self, vocabulary: LLTokenizer, source: str) -> None:
        self._start = LLMatcher(vocabulary, source, log_level=0, limits=_LIMITS)
        self._start.compute_bitmask()  # A grammar that allows no text fails only here.
        _raise_if_failed(self._start)
        self.exhausted = False
        """Whether the lexer is full, so that the grammar must be compiled again."""

    def start(self) -> "_Matcher":
        return _Matcher(self, self._start.deep_copy())


class _Matcher:
    """The engine's `Matcher`, on llguidance."""

    def __init__(self, grammar: CompiledGrammar, matcher: LLMatcher) -> None:
        self._grammar = grammar
        self._matcher = matcher

    def mask(self) -> bytes:
        mask = self._matcher.compute_bitmask()
        if not self._matcher.is_error():
            return mask
        self._grammar.exhausted |= self._matcher.get_error().startswith(_LEXER_FULL)
        # Any token will do, as `advance` then gives the cause. `min_tokens` may ban the end token.
        return b"\xff" * len(mask)

    def advance(self, token: int) -> bool:
        self._matcher.consume_token(token)
        _raise_if_failed(self._matcher)
        return self._matcher.is_stopped()

    def copy(self) -> "_Matcher":
        return _Matcher(self._grammar, self._matcher.deep_copy())


def _raise_if_failed(matcher: LLMatcher) -> None:
    if not matcher.is_error():
        return
    # The lines after the first quote the grammar, which may be long.
    lines = matcher.get_error().removesuffix("<non-verbose/>").splitlines()
    reason = " ".join(line for line in lines if line == lines[0] or line.startswith("error:"))
    if reason.startswith("NoExtension"):
        reason = "no text can satisfy it"
    if reason.startswith(_LEXER_FULL):
        reason = f"a regex in it is too ambiguous ({reason}); simplify it"
    raise GrammarError(shorten(reason, 400))

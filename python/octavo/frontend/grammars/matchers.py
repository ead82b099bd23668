"""A compiled grammar, and each sequence's place in it."""

from textwrap import shorten

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from octavo.engine.grammars import GrammarError

_LIMITS = LLParserLimits(verbose_errors=False)
_SPENT = "lexer error"


class CompiledGrammar:
    """All its matchers share one lexer, which keeps each state that any mask has met.

    An ambiguous regex fills that to its limit, about 90 MB, and then every matcher fails.
    """

    def __init__(self, vocabulary: LLTokenizer, source: str) -> None:
        self._start = LLMatcher(vocabulary, source, log_level=0, limits=_LIMITS)
        self._start.compute_bitmask()  # A grammar that allows no text fails only here.
        _raise_if_failed(self._start)
        self.spent = False
        """Whether that has happened."""

    def start(self) -> "_Matcher":
        return _Matcher(self, self._start.deep_copy())


class _Matcher:
    def __init__(self, grammar: CompiledGrammar, matcher: LLMatcher) -> None:
        self._grammar = grammar
        self._matcher = matcher

    def mask(self) -> bytes:
        mask = self._matcher.compute_bitmask()
        if not self._matcher.is_error():
            return mask
        self._grammar.spent |= self._matcher.get_error().startswith(_SPENT)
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
    if reason.startswith(_SPENT):
        reason = f"a regex in it is too ambiguous ({reason}); simplify it"
    raise GrammarError(shorten(reason, 400))

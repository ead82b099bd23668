"""Lark grammars to matchers over a model's tokens, on threads that no step waits for."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
from textwrap import shorten
from typing import cast

from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from llguidance.hf import from_tokenizer

from octavo.core.options import EngineOptions
from octavo.engine.grammars import Grammar, GrammarError
from octavo.frontend.defaults import eos_tokens
from octavo.frontend.grammars import trial
from octavo.frontend.grammars.lark import check_text, refusal
from octavo.frontend.tokenizer import Tokenizer
from octavo.weights.repository import LoadError, Repository

_THREADS = 4
_CACHED_GRAMMARS = 64
_LIMITS = LLParserLimits(verbose_errors=False)

# Otherwise a mask first spells out all the text that the grammar dictates, with no limit on time.
_NO_FORCING = '\n%llguidance {"no_forcing": true}\n'


class GrammarCompiler:
    """It reads the vocabulary at the first grammar, and loads the tokenizer if it has none."""

    def __init__(self, options: EngineOptions, tokenizer: Tokenizer | None = None) -> None:
        vocabulary = _Vocabulary(options, tokenizer)
        pool = ThreadPoolExecutor(_THREADS, "octavo-grammar")
        cached = lru_cache(_CACHED_GRAMMARS)
        self._compiled = cached(lambda source: pool.submit(_Grammar, vocabulary, source))
        self._tried = cached(lambda source: pool.submit(_try, vocabulary, source))

    def submit(self, source: str) -> Future[Grammar]:
        """Compile a grammar that has passed `check`, in this process or in another."""
        return cast("Future[Grammar]", self._compiled(source + _NO_FORCING))

    def check(self, source: str) -> None:
        """Refuse a grammar that the engine could not follow."""
        check_text(source)
        try:
            self._tried(source + _NO_FORCING).result()
            self.submit(source).result()
        except GrammarError as error:
            raise refusal(str(error)) from None


class _Vocabulary:
    def __init__(self, options: EngineOptions, tokenizer: Tokenizer | None) -> None:
        self._options = options
        self._tokenizer = tokenizer
        self._lock = threading.Lock()
        self._tokens: LLTokenizer | None = None
        self.added: list[str] = []

    def get(self) -> LLTokenizer:
        with self._lock:
            try:
                self._tokens = self._tokens or self._read()
            except (LoadError, ValueError) as error:
                raise GrammarError(f"llguidance cannot read the tokenizer: {error}") from None
            return self._tokens

    def _read(self) -> LLTokenizer:
        model = self._options.model
        tokenizer = self._tokenizer or Tokenizer.load(model, self._options.frontend)
        hf, self.added = tokenizer.hf, list(tokenizer.added.values())
        eos = eos_tokens(Repository(model), tokenizer)
        return from_tokenizer(hf, eos_token=sorted(t for t in eos if t < len(hf)) or None)


def _try(vocabulary: _Vocabulary, source: str) -> None:
    if not trial.survives(source, vocabulary.get().vocab_size, vocabulary.added):
        raise GrammarError(
            f"it is too deep, or takes over {trial.CPU_SECONDS} seconds to compile; simplify it"
        )


class _Grammar:
    def __init__(self, vocabulary: _Vocabulary, source: str) -> None:
        self._start = LLMatcher(vocabulary.get(), source, log_level=0, limits=_LIMITS)
        self._start.compute_bitmask()  # A grammar that allows no text fails only here.
        _raise_if_failed(self._start)

    def start(self) -> "_Matcher":
        return _Matcher(self._start.deep_copy())


class _Matcher:
    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    def mask(self) -> bytes:
        return self._matcher.compute_bitmask()  # If this fails, so does the next `advance`.

    def advance(self, token: int) -> bool:
        self._matcher.consume_token(token)
        _raise_if_failed(self._matcher)
        return self._matcher.is_stopped()

    def copy(self) -> "_Matcher":
        return _Matcher(self._matcher.deep_copy())


def _raise_if_failed(matcher: LLMatcher) -> None:
    if not matcher.is_error():
        return
    # The lines after the first quote the grammar, which may be long.
    lines = matcher.get_error().removesuffix("<non-verbose/>").splitlines()
    reason = " ".join(line for line in lines if line == lines[0] or line.startswith("error:"))
    if reason.startswith("NoExtension"):
        reason = "no text can satisfy it"
    raise GrammarError(shorten(reason, 400))

"""Lark grammars to matchers over a model's tokens, on threads that no step waits for."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
from typing import cast
from weakref import WeakValueDictionary

from llguidance import LLTokenizer

from octavo.core.options import EngineOptions
from octavo.engine.grammars import Grammar, GrammarError
from octavo.frontend.generation_config import eos_tokens
from octavo.frontend.grammars import trial
from octavo.frontend.grammars.lark import check_text, refusal
from octavo.frontend.grammars.matchers import CompiledGrammar
from octavo.frontend.tokenization.saved import SavedTokenizer
from octavo.frontend.tokenization.tokenizer import Tokenizer
from octavo.weights.repository import LoadError, Repository

_THREADS = 4
_CHECKED_GRAMMARS = 64
_IDLE_GRAMMARS = 4

# Otherwise a mask first spells out all the text that the grammar dictates, with no limit on time.
_NO_FORCING = '\n%llguidance {"no_forcing": true}\n'


class GrammarCompiler:
    """Checks, compiles and caches grammars for one model.

    The vocabulary is read at the first grammar, and the tokenizer loaded then if none was given.
    """

    def __init__(self, options: EngineOptions, tokenizer: Tokenizer | None = None) -> None:
        vocabulary = _Vocabulary(options, tokenizer)
        pool = ThreadPoolExecutor(_THREADS, "octavo-grammar")
        self._compiled = compiled = _Cache(lambda source: pool.submit(_compile, vocabulary, source))
        cached = lru_cache(_CHECKED_GRAMMARS)
        tried = cached(lambda source: pool.submit(_try, vocabulary, source))

        @cached
        def check(source: str) -> None:
            tried(source).result()
            compiled.get(source).result()

        self._check = check

    def submit(self, source: str) -> Future[Grammar]:
        """Compile a grammar that has passed `check`, in this process or in another."""
        return cast("Future[Grammar]", self._compiled.get(source + _NO_FORCING))

    def check(self, source: str) -> None:
        """Refuse a grammar that the engine could not follow."""
        check_text(source)
        try:
            self._check(source + _NO_FORCING)
        except GrammarError as error:
            raise refusal(str(error)) from None


class _Cache:
    """The grammars in use, and only the last few others, since each may have grown large."""

    def __init__(self, submit: Callable[[str], Future[CompiledGrammar]]) -> None:
        self._submit = submit
        self._lock = threading.Lock()
        self._alive: WeakValueDictionary[str, Future[CompiledGrammar]] = WeakValueDictionary()
        self._recent: deque[Future[CompiledGrammar]] = deque(maxlen=_IDLE_GRAMMARS)

    def get(self, source: str) -> Future[CompiledGrammar]:
        with self._lock:
            future = self._alive.get(source)
            if future and future in self._recent:
                self._recent.remove(future)
            if future is None or _is_exhausted(future):
                future = self._alive[source] = self._submit(source)
            self._recent.append(future)
            return future


def _is_exhausted(future: Future[CompiledGrammar]) -> bool:
    return future.done() and not future.exception() and future.result().exhausted


class _Vocabulary:
    """The tokenizer in llguidance's form, which is made on first use."""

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
        eos = sorted(t for t in eos_tokens(Repository(model), tokenizer) if t < len(hf)) or None
        if isinstance(hf, SavedTokenizer):
            return LLTokenizer(hf.backend_tokenizer.to_str(), eos_token=eos)
        from llguidance.hf import from_tokenizer  # This imports transformers.

        return from_tokenizer(hf, eos_token=eos)


def _compile(vocabulary: _Vocabulary, source: str) -> CompiledGrammar:
    return CompiledGrammar(vocabulary.get(), source)


def _try(vocabulary: _Vocabulary, source: str) -> None:
    if not trial.survives(source, vocabulary.get().vocab_size, vocabulary.added):
        raise GrammarError(
            f"it is too deep, or takes over {trial.CPU_SECONDS} seconds to compile; simplify it"
        )

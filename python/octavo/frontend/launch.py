"""Puts an engine together."""

from octavo.core.options import EngineOptions
from octavo.engine.engine import Engine
from octavo.executor.local import LocalExecutor
from octavo.frontend.grammars.compiler import GrammarCompiler


def start_engine(options: EngineOptions, grammars: GrammarCompiler | None = None) -> Engine:
    """An engine in the frontend's process shares its `grammars`; any other makes its own."""
    grammars = grammars or GrammarCompiler(options)
    return Engine(LocalExecutor(options), options.cache.enable_prefix_caching, grammars)

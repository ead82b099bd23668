"""Puts an engine together."""

from octavo.core.options import EngineOptions
from octavo.engine.engine import Engine
from octavo.executor.local import LocalExecutor


def start_engine(options: EngineOptions) -> Engine:
    return Engine(LocalExecutor(options), options.cache.enable_prefix_caching)

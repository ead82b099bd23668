"""Building an engine from its options."""

from octavo.core.options import EngineOptions
from octavo.engine.engine import Engine
from octavo.executor.distributed import DistributedExecutor
from octavo.executor.local import LocalExecutor
from octavo.frontend.grammars.compiler import GrammarCompiler


def start_engine(
    options: EngineOptions, grammars: GrammarCompiler | None = None, replica: int = 0
) -> Engine:
    """Load the model. Pass `grammars` to share the frontend's compiler, within one process."""
    executor = DistributedExecutor if options.parallel.has_workers else LocalExecutor
    return Engine(
        executor(options, replica),
        options.cache.enable_prefix_caching,
        grammars or GrammarCompiler(options),
        options.drafting.speculation,
    )

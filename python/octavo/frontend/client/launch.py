"""Building an engine from its options."""

from octavo.core.options import EngineOptions
from octavo.engine.engine import Engine
from octavo.executor.distributed import DistributedExecutor
from octavo.executor.external import ExternalExecutor
from octavo.executor.local import LocalExecutor
from octavo.frontend.grammars.compiler import GrammarCompiler


def start_engine(
    options: EngineOptions, grammars: GrammarCompiler | None = None, replica: int = 0
) -> Engine:
    """Load the model. Pass `grammars` to share the frontend's compiler, within one process."""
    local = ExternalExecutor if options.parallel.is_external else LocalExecutor
    executor = DistributedExecutor if options.parallel.has_workers else local
    return Engine(
        executor(options, replica),
        options.cache.enable_prefix_caching,
        grammars or GrammarCompiler(options),
        options.drafting.speculation,
    )

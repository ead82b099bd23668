"""Building an engine from its options."""

from functools import partial

from octavo.core.options import EngineOptions
from octavo.engine.engine import Engine
from octavo.engine.joint import AnyEngine, JointEngine
from octavo.executor.distributed import DistributedExecutor
from octavo.executor.external import ExternalExecutor
from octavo.executor.local import LocalExecutor
from octavo.frontend.grammars.compiler import GrammarCompiler


def start_engine(
    options: EngineOptions, grammars: GrammarCompiler | None = None, replica: int = 0
) -> AnyEngine:
    """Load the model. Pass `grammars` to share the frontend's compiler, within one process."""
    make_engine = partial(
        Engine,
        prefix_caching=options.cache.enable_prefix_caching,
        grammars=grammars or GrammarCompiler(options),
        speculation=options.drafting.speculation,
    )
    if options.parallel.joint_replicas > 1:
        return JointEngine(DistributedExecutor(options), make_engine)
    local = ExternalExecutor if options.parallel.is_external else LocalExecutor
    executor = DistributedExecutor if options.parallel.has_workers else local
    return make_engine(executor(options, replica))

"""vLLM's path to the engine arguments."""

from octavo.core.engine_args import AsyncEngineArgs as AsyncEngineArgs
from octavo.core.engine_args import EngineArgs as EngineArgs

"""vLLM's path to the outputs."""

from octavo.core.outputs import CompletionOutput as CompletionOutput
from octavo.core.outputs import EmbeddingOutput as EmbeddingOutput
from octavo.core.outputs import EmbeddingRequestOutput as EmbeddingRequestOutput
from octavo.core.outputs import RequestOutput as RequestOutput

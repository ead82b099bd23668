"""vLLM's path to the outputs."""

from octavo.core.outputs import ClassificationOutput as ClassificationOutput
from octavo.core.outputs import ClassificationRequestOutput as ClassificationRequestOutput
from octavo.core.outputs import CompletionOutput as CompletionOutput
from octavo.core.outputs import EmbeddingOutput as EmbeddingOutput
from octavo.core.outputs import EmbeddingRequestOutput as EmbeddingRequestOutput
from octavo.core.outputs import PoolingOutput as PoolingOutput
from octavo.core.outputs import PoolingRequestOutput as PoolingRequestOutput
from octavo.core.outputs import RequestOutput as RequestOutput
from octavo.core.outputs import ScoringOutput as ScoringOutput
from octavo.core.outputs import ScoringRequestOutput as ScoringRequestOutput

"""vLLM's path to the settings of a generation."""

from octavo.core.beam_search import BeamSearchParams as BeamSearchParams
from octavo.core.sampling_params import RequestOutputKind as RequestOutputKind
from octavo.core.sampling_params import SamplingParams as SamplingParams
from octavo.core.structured_outputs import StructuredOutputsParams as StructuredOutputsParams

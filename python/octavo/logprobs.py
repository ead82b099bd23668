"""vLLM's path to `Logprob`."""

from octavo.core.outputs import Logprob as Logprob

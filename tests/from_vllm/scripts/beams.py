from vllm import LLM
from vllm.inputs import TextPrompt
from vllm.sampling_params import BeamSearchParams

llm = LLM(model="facebook/opt-125m")
(output,) = llm.beam_search([TextPrompt(prompt="Hi")], BeamSearchParams(beam_width=3, max_tokens=4))
assert len({tuple(sequence.tokens) for sequence in output.sequences}) == 3

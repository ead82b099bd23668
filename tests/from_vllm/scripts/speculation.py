from vllm import LLM, SamplingParams

llm = LLM(model="facebook/opt-6.7b", spec_model="facebook/opt-125m", spec_tokens=3)
(output,) = llm.generate("The future of AI is", SamplingParams(temperature=0, ignore_eos=True))
assert output.outputs[0].num_accepted_draft_tokens > 0

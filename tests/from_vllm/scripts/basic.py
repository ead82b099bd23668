from vllm import LLM, SamplingParams

prompts = ["Hello, my name is", "The capital of France is"]
llm = LLM(model="facebook/opt-125m")
outputs = llm.generate(prompts, SamplingParams(temperature=0.8, top_p=0.95))
assert [output.prompt for output in outputs] == prompts
assert all(isinstance(output.outputs[0].text, str) for output in outputs)

from vllm import LLM, SamplingParams
from vllm.sampling_params import StructuredOutputsParams

llm = LLM(model="Qwen/Qwen2.5-3B-Instruct", structured_outputs_config={"backend": "xgrammar"})
choice = StructuredOutputsParams(choice=["Positive", "Negative"])
outputs = llm.generate("Classify: wonderful!", SamplingParams(structured_outputs=choice))
assert outputs[0].outputs[0].text in ("Positive", "Negative")

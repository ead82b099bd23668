from vllm import LLM, SamplingParams
from vllm.lora.request import LoRARequest

llm = LLM(model="meta-llama/Llama-3.2-3B-Instruct", enable_lora=True)
sql = LoRARequest("sql_adapter", 1, "adapter")
params = SamplingParams(temperature=0, logprobs=0)
tuned, plain = llm.generate(["SELECT", "SELECT"], params, lora_request=[sql, None])
assert tuned.lora_request.name == "sql_adapter" and plain.lora_request is None
assert tuned.outputs[0].lora_request is sql
assert tuned.outputs[0].cumulative_logprob != plain.outputs[0].cumulative_logprob

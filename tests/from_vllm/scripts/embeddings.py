from vllm import LLM
from vllm.outputs import EmbeddingRequestOutput
from vllm.pooling_params import PoolingParams

llm = LLM(model="intfloat/e5-mistral-7b-instruct", runner="pooling", convert="embed")
(output,) = llm.embed(["Hello"], pooling_params=PoolingParams())
assert isinstance(output, EmbeddingRequestOutput)
assert output.outputs.hidden_size == llm.model_config.get_hidden_size()

from PIL import Image
from vllm import LLM, SamplingParams

llm = LLM(
    model="llava-hf/llava-1.5-7b-hf", limit_mm_per_prompt={"image": 1}, skip_mm_profiling=True
)
text = "USER: <image>\nWhat is this? ASSISTANT:"
prompt = {"prompt": text, "multi_modal_data": {"image": Image.new("RGB", (48, 48), "teal")}}
(output,) = llm.generate(prompt, SamplingParams(max_tokens=2))
assert output.prompt_token_ids.count(llm.model_config.hf_config.image_token_id) == 16

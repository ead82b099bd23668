from vllm import LLM, SamplingParams

llm = LLM(
    "meta-llama/Llama-3.1-8B-Instruct",
    swap_space=4,
    cpu_offload_gb=0,
    enable_chunked_prefill=True,
    disable_custom_all_reduce=True,
    disable_log_stats=False,
    compilation_config={"cudagraph_capture_sizes": [1, 2, 4]},
    served_model_name="llama",
    max_model_len=2048,
)
(output,) = llm.generate("Hi", SamplingParams(n=2, max_tokens=3, ignore_eos=True))
assert [len(each.token_ids) for each in output.outputs] == [3, 3]

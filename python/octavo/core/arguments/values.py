"""Values that vLLM takes for options that Octavo has too. Any other is the option's to check."""

from octavo.core.arguments.rows import Table, accept, becomes, refuse, row

_LEVELS = "DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL"
_ATTENTION_KERNELS = (
    "FLASH_ATTN", "FLASHINFER", "TRITON_ATTN", "FLEX_ATTENTION", "XFORMERS", "TORCH_SDPA",
    "ROCM_ATTN", "ROCM_AITER_FA", "CPU_ATTN", "FLASHMLA", "TRITON_MLA", "CUTLASS_MLA",
)  # fmt: skip

VALUES: Table = {
    "max_model_len": row(
        None,
        accept(
            "The length is the model's, and the engine starts with a smaller cache.", -1, "auto"
        ),
    ),
    "model_impl": row(None, becomes("model_impl", "vllm", fixed="octavo")),
    "load_format": row(
        None,
        becomes("load_format", "hf", fixed="auto"),
        becomes(
            "load_format", "fastsafetensors", "instanttensor", "runai_streamer", fixed="safetensors"
        ),
        refuse("Use the model's Hugging Face files, and leave it out.", "mistral", "tensorizer"),
        refuse("Use `quantization` as `int4` or `int8`.", "bitsandbytes"),
    ),
    "quantization": row(None, refuse("Use `int4` or `int8`.", "bitsandbytes")),
    "tokenizer_mode": row(
        None, refuse("Use the model's Hugging Face tokenizer, and leave it out.", "mistral")
    ),
    "kv_cache_dtype": row(
        None, refuse("The cache follows `dtype`; set that instead.", "bfloat16", "float16")
    ),
    "attention_backend": row(None, accept("Octavo chooses its own kernels.", *_ATTENTION_KERNELS)),
    "distributed_executor_backend": row(
        None, accept("A single rank runs in the engine's process by default.", "uni")
    ),
    "log_level": row(None, *(becomes("log_level", each, fixed=each.lower()) for each in _LEVELS)),
}

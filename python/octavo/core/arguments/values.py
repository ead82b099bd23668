"""Values that vLLM takes for options that Octavo has too. Any other is the option's to check."""

from octavo.core.arguments.rows import Table, accept, becomes, refuse, row

_LEVELS = "DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL"
_ATTENTION_KERNELS = (
    "FLASH_ATTN", "FLASHINFER", "TRITON_ATTN", "FLEX_ATTENTION", "XFORMERS", "TORCH_SDPA",
    "ROCM_ATTN", "ROCM_AITER_FA", "CPU_ATTN", "FLASHMLA", "TRITON_MLA", "CUTLASS_MLA",
    "FLASH_ATTN_MLA", "FLASHINFER_MLA", "ROCM_AITER_MLA", "ROCM_AITER_TRITON_MLA",
    "FLASHMLA_SPARSE", "FLASH_ATTN_MLA_SPARSE", "FLASHINFER_MLA_SPARSE", "ROCM_AITER_MLA_SPARSE",
    "FLASHMLA_SPARSE_DSV4", "FLASHINFER_MLA_SPARSE_DSV4", "ROCM_FLASHMLA_SPARSE_DSV4",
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
        None,
        becomes("tokenizer_mode", "glm5_next", fixed="hf"),
        refuse("Use the model's Hugging Face tokenizer, and leave it out.", "mistral", "qwen4"),
    ),
    "kv_cache_dtype": row(
        None,
        becomes("kv_cache_dtype", "fp8_ds_mla", fixed="fp8"),
        refuse("The cache follows `dtype`; set that instead.", "bfloat16", "float16"),
    ),
    "reasoning_parser": row(
        None,
        refuse(
            "Use `minimax_m2`, or `none` to leave the reasoning in `content`, with no opening tag.",
            "minimax_m2_append_think",
        ),
    ),
    "attention_backend": row(None, accept("Octavo chooses its own kernels.", *_ATTENTION_KERNELS)),
    "distributed_executor_backend": row(
        None, accept("A single rank runs in the engine's process by default.", "uni")
    ),
    "log_level": row(None, *(becomes("log_level", each, fixed=each.lower()) for each in _LEVELS)),
}

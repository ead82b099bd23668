"""Arguments that vLLM has dropped, and that launch lines and scripts still carry."""

from octavo.core.arguments.rows import accept, accepted, becomes, joined, off, refuse, refused, row

FORMER = joined(
    [
        {
            "task": row(
                "auto",
                off("auto"),
                becomes("runner", "generate", "transcription", fixed="generate"),
                becomes("runner", "embed", "embedding", "classify", "score", fixed="pooling"),
                refuse("Use `runner`."),
            ),
            "rope_theta": row(None, refuse("Set it in `hf_overrides`.")),
            "speculative_model": row(
                None,
                becomes("speculative_config.method", "[ngram]", fixed="ngram"),
                becomes("speculative_config.model"),
            ),
            "num_speculative_tokens": row(
                None, becomes("speculative_config.num_speculative_tokens")
            ),
            "ngram_prompt_lookup_max": row(None, becomes("speculative_config.prompt_lookup_max")),
            "ngram_prompt_lookup_min": row(None, becomes("speculative_config.prompt_lookup_min")),
            "worker_use_ray": row(
                False, off(False), becomes("distributed_executor_backend", fixed="ray")
            ),
            "guided_decoding_backend": row(None, accept("llguidance enforces every constraint.")),
        },
        accepted(
            "A preempted request resumes from the prefix cache; nothing is swapped.",
            swap_space=None,
            preemption_mode=None,
        ),
        accepted("No prompt is ever logged.", disable_log_requests=False),
        accepted("The server separates reasoning by default.", enable_reasoning=False),
        accepted(
            "It tunes parts of vLLM that Octavo does not have.",
            use_v2_block_manager=True,
            num_scheduler_steps=None,
            num_lookahead_slots=None,
            scheduler_delay_factor=None,
            multi_step_stream_outputs=True,
            max_num_partial_prefills=None,
            max_long_partial_prefills=None,
            disable_async_output_proc=False,
            disable_frontend_multiprocessing=False,
            disable_cascade_attn=False,
            disable_mm_preprocessor_cache=False,
            tokenizer_pool_size=None,
            cuda_graph_sizes=[],
            mamba_cache_mode=None,
        ),
        refused(
            "An FP8 cache takes the checkpoint's scales; leave it out.", calculate_kv_scales=False
        ),
        refused(
            "Pooling follows the model's sentence-transformers files; set it there.",
            override_pooler_config=None,
        ),
        refused("An adapter cannot add tokens; merge it into its model.", lora_extra_vocab_size=0),
    ]
)

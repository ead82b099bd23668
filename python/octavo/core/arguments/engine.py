"""vLLM's engine arguments that are not options of Octavo, each with vLLM's default."""

from octavo.core.arguments.rows import (
    accept,
    accepted,
    becomes,
    converted,
    joined,
    lower,
    off,
    refuse,
    refused,
    row,
)

_KERNELS = "Octavo chooses its own kernels."
_STATES = "Recurrent states are float32; leave it out."

_MODEL = [
    {
        "convert": row(
            "auto",
            off("auto", "none"),
            becomes("runner", "embed", "classify", fixed="pooling"),
            refuse("Use `runner`."),
        ),
        "config_format": row(
            "auto", off("auto", "hf"), refuse("Only config.json is read; leave it out.")
        ),
        "pooler_config": row(
            None, refuse("Pooling follows the model's sentence-transformers files; set it there.")
        ),
        "pooler_config.task": row(
            None,
            becomes("runner", "embed", fixed="pooling"),
            refuse("The model's files decide its task; leave it out."),
        ),
        "ignore_patterns": row([], accept("Only the files that loading reads are downloaded.")),
    },
    accepted("A checkpoint's model code is never run.", code_revision=None),
    accepted(
        "Octavo loads weights in its own way.",
        allow_deprecated_quantization=False,
        safetensors_load_strategy=None,
        safetensors_prefetch_num_threads=None,
        safetensors_prefetch_block_size=None,
        use_tqdm_on_load=True,
        release_weight_page_cache=False,
        pt_load_map_location=None,
        shuffle_safetensors_files=False,
        max_parallel_loading_workers=None,
    ),
    refused("Put the config in the model's folder, or use `hf_overrides`.", hf_config_path=None),
    refused("Use `quantization`, or a quantised checkpoint.", quantization_config=None),
    refused(
        "Weights come from a folder or the Hub; leave it out.",
        model_loader_extra_config=None,
        model_share_config=None,
    ),
    refused(
        "Register a family of your own, as docs/guide/adding-a-model.md shows.",
        model_class_overrides=None,
    ),
    refused(
        "A model always keeps its window; lower `max_model_len` to stay within it.",
        disable_sliding_window=False,
    ),
    refused(
        "Weights stay on the device; use `quantization` or `tensor_parallel_size` to make them "
        "fit.",
        offload_backend="auto",
        cpu_offload_gb=0,
        cpu_offload_params=[],
        offload_group_size=0,
        offload_num_in_group=1,
        offload_prefetch_step=1,
        offload_params=[],
    ),
    refused(
        "Octavo has no such model or device; leave it out.",
        diffusion_config=None,
        engram_config=None,
        additional_config=None,
    ),
    refused(
        "vLLM's classes and plug-ins do not load here; leave it out.",
        io_processor_plugin=None,
        worker_cls="auto",
        worker_extension_cls=None,
        scheduler_cls=None,
    ),
    {
        "weight_transfer_config": row(None, refuse("Leave it out.")),
        "weight_transfer_config.backend": row(
            "nccl",
            accept("The training routes take NCCL and Gloo without it.", "nccl"),
            refuse("Send the weights with `TrainerClient`, or hand them to `load_weights`."),
        ),
    },
    refused(
        "Leave it out: `sleep` treats all weights alike, and no process is saved.",
        sleep_preserve_parameter_names=[],
        checkpoint_prepare_on_startup=False,
    ),
    accepted(
        "Octavo manages the device's memory in its own way.",
        sleep_mode_backend=None,
        sleep_mode_offload_cudagraph=False,
        enable_cumem_allocator=False,
        enable_nccl_comm_suspend=False,
        enable_extensible_kv_cache=False,
    ),
]

_GENERATION = [
    {
        "spec_method": row(None, becomes("speculative_config.method")),
        "spec_model": row(None, becomes("speculative_config.model")),
        "spec_tokens": row(None, becomes("speculative_config.num_speculative_tokens")),
        "structured_outputs_config": row(None, refuse("Leave it out.")),
        "structured_outputs_config.backend": row(
            "auto", accept("llguidance enforces every constraint.")
        ),
        "structured_outputs_config.reasoning_parser": row(
            None,
            becomes("reasoning_parser"),
            refuse("Only the server separates reasoning; leave it out."),
        ),
        "structured_outputs_config.enable_in_reasoning": row(
            False, off(False), refuse("Use `--reasoning-parser none` to constrain the whole reply.")
        ),
    },
    {
        f"structured_outputs_config.{name}": row(
            False, off(False), refuse("Set it in each request's `structured_outputs`.")
        )
        for name in ("disable_any_whitespace", "disable_additional_properties")
    },
    refused("Pass `logits_processors` in `SamplingParams`, as functions.", logits_processors=[]),
    refused("Use each request's `logit_bias` or `allowed_token_ids`.", masked_token_ids=[]),
    refused("Score a given text with `prompt_logprobs`.", enable_trace_replay=False),
    refused(
        "Outputs do not carry that; leave it out.",
        enable_return_routed_experts=False,
        return_sampling_mask=False,
        aux_output_config=None,
        per_request_spec_decode_metrics="none",
    ),
    refused(
        "Sampling has no such setting; leave it out.", use_fp64_gumbel=False, watermark_config=None
    ),
    refused(
        "Send text, token ids or the media themselves.",
        enable_prompt_embeds=False,
        enable_mm_embeds=False,
    ),
    refused(
        "Choose a built-in format with `--reasoning-parser`.",
        reasoning_parser_plugin=None,
        reasoning_config=None,
    ),
]

_KERNEL_CHOICES = [
    {
        "attention_config": row(None, accept(_KERNELS)),
        "attention_config.use_non_causal": row(
            False, off(False), refuse("The model's config decides its mask; use `hf_overrides`.")
        ),
    },
    accepted(
        _KERNELS,
        kernel_config=None,
        ir_op_priority=None,
        enable_flashinfer_autotune=True,
        monokernel=False,
        moe_backend=None,
        linear_backend=None,
        sparse_indexer_topk_backend=None,
        gdn_prefill_backend=None,
        kda_prefill_backend=None,
        kda_decode_backend=None,
        mamba_backend=None,
        mamba_ssu_algorithm=None,
        mamba_prefill_backend=None,
        use_replayssm=False,
        replayssm_buffer_len=None,
        mm_encoder_attn_backend=None,
        lora_split_k_reduction=None,
        specialize_active_lora=False,
        kv_sharing_fast_prefill=False,
        disable_custom_all_reduce=False,
    ),
    accepted(
        "Nothing is compiled at run time, and graphs are captured as they are needed.",
        compilation_config=None,
        optimization_level=None,
        performance_mode=None,
        cudagraph_capture_sizes=[],
        max_cudagraph_capture_size=None,
        jit_monitor_mode=None,
        jit_monitor_verbose=False,
    ),
]

_CACHE_AND_SCHEDULING = [
    {
        name: row("auto", off("auto", "float32"), refuse(_STATES))
        for name in ("mamba_cache_dtype", "mamba_ssm_cache_dtype")
    },
    refused(_STATES, enable_mamba_cache_stochastic_rounding=False, mamba_cache_philox_rounds=0),
    {
        "device_memory_utilization": row(None, becomes("gpu_memory_utilization")),
        "max_num_scheduled_tokens": row(None, becomes("max_num_batched_tokens")),
        "max_num_active_seqs": row(None, becomes("max_num_seqs")),
        "max_num_queued_reqs": row(
            None,
            becomes("max_open_sequences"),
            refuse("Only the server turns requests away; leave it out."),
        ),
    },
    refused("Bound the queue with `--max-open-sequences`.", max_num_queued_tokens=None),
    refused(
        "`kv_cache_dtype` applies to every layer; leave one of the two out.",
        kv_cache_dtype_skip_layers=[],
    ),
    refused(
        "There are no connectors or cache events. `kv_offloading_size` and `kv_offloading_dir` "
        "keep prefixes in host memory and on disk.",
        kv_transfer_config=None,
        kv_events_config=None,
        ec_transfer_config=None,
        ec_events_config=None,
        ec_manager_config=None,
        max_num_inflight_kv_loads=None,
        max_async_kv_loads_per_step=None,
        mm_encoder_only=False,
    ),
    accepted(
        "A prompt goes in chunks whenever it exceeds `max_num_batched_tokens`.",
        enable_chunked_prefill=True,
        disable_chunked_mm_input=False,
        long_prefill_token_threshold=None,
        long_prefill_token_threshold_adaptive=False,
        pp_microbatch_min_tokens=None,
    ),
    accepted(
        "It tunes vLLM's scheduler.",
        scheduler_reserve_full_isl=True,
        watermark=None,
        prefill_schedule_interval=None,
        enable_prefill_hold=False,
        prefill_hold_ttft_weight=None,
        prefill_hold_max_wait=None,
        cache_aware_admission_window=None,
        cache_aware_admission_threshold=None,
        async_scheduling=True,
        async_scheduling_depth=None,
        stream_interval=None,
    ),
    accepted(
        "Octavo lays out its cache and matches prefixes in its own way.",
        prefix_caching_hash_algo=None,
        prefix_cache_retention_interval=None,
        prefix_match_unit=None,
        swa_bounded_replay=True,
        mamba_block_size=None,
        enable_mamba_shared_prefix_checkpoint=False,
        disable_hybrid_kv_cache_manager=False,
        encoder_cache_size=None,
    ),
]

_PARALLELISM = [
    {
        "data_parallel_backend": row(
            "mp",
            off("mp"),
            becomes("distributed_executor_backend", "ray"),
            refuse("Use `distributed_executor_backend`."),
        ),
        "cpu_distributed_timeout_seconds": row(
            None, refuse("Use `distributed_timeout_seconds`, which covers every group of ranks.")
        ),
    },
    refused(
        "Several nodes need Ray: start a cluster, and give one command "
        "`distributed_executor_backend` as `ray`.",
        nnodes=1,
        node_rank=0,
    ),
    refused(
        "One server runs all its replicas; give one command `data_parallel_size` alone, and for "
        "several nodes `distributed_executor_backend` as `ray`.",
        data_parallel_rank=None,
        data_parallel_start_rank=None,
        data_parallel_size_local=None,
        data_parallel_address=None,
        data_parallel_rpc_port=None,
        data_parallel_hybrid_lb=False,
        data_parallel_external_lb=False,
        data_parallel_multi_port_external_lb=False,
    ),
    refused(
        "The number of ranks is fixed; start the server again with another `data_parallel_size`.",
        enable_elastic_ep=False,
        elastic_ep_max_dp_size=None,
    ),
    refused(
        "A context is not divided among ranks; use `tensor_parallel_size` or "
        "`pipeline_parallel_size`.",
        decode_context_parallel_size=1,
        prefill_context_parallel_size=1,
    ),
    refused("Choose GPUs with `CUDA_VISIBLE_DEVICES`.", device_ids=None),
    refused(
        "Start the program under `numactl` or `taskset`.", numa_bind_nodes=[], numa_bind_cpus=[]
    ),
    accepted("A rank always reads only its own experts.", enable_ep_weight_filter=False),
    accepted(
        "Ranks exchange tokens through torch.distributed, within `distributed_timeout_seconds`.",
        all2all_backend=None,
        all2all_timeout_seconds=None,
    ),
    refused(
        "Each rank keeps one run of consecutive experts, and none is moved or duplicated to "
        "balance the load; leave it out.",
        enable_eplb=False,
        eplb_config=None,
        expert_placement_strategy="linear",
    ),
    accepted(
        "It tunes how vLLM's ranks share work.",
        numa_bind=False,
        dcp_comm_backend=None,
        dcp_q_replicate=False,
        dcp_kv_cache_interleave_size=None,
        cp_kv_cache_interleave_size=None,
        data_parallel_coordinator_startup_timeout_seconds=None,
        enable_hc_sp=False,
        enable_batch_sharded_sampling=False,
        enable_dbo=False,
        ubatch_size=None,
        dbo_decode_token_threshold=None,
        dbo_prefill_token_threshold=None,
        dbo_schedule=None,
        dp_sync_interval=None,
        disable_nccl_for_dp_synchronization=False,
        enable_shm_tensor_arena=False,
        fully_sharded_loras=False,
        mm_encoder_tp_mode=None,
    ),
    refused(
        "Leave it out: docs/guide/server.md says what happens when an engine fails.",
        enable_fault_tolerance=False,
        fault_tolerance_config=None,
        watchdog_config=None,
    ),
]

_MEDIA_AND_ADAPTERS = [
    {
        "language_model_only": row(
            False, off(False), becomes("limit_mm_per_prompt.image", fixed=0)
        ),
    },
    accepted(
        "Octavo prepares and caches media in its own way.",
        renderer_num_workers=None,
        mm_processor_cache_gb=None,
        mm_processor_cache_type=None,
        mm_hasher_algorithm=None,
        mm_shm_cache_max_object_size_mb=None,
        mm_shm_cache_buffer_name=None,
        skip_mm_profiling=False,
        mm_tensor_ipc=None,
        mm_processor_device=None,
        mm_ipc_gpu_memory_gb=None,
        mm_device_do_normalize=True,
    ),
    accepted("Images always keep their places in a message.", interleave_mm_strings=False),
    refused(
        "There is no video, and images are read one way; leave it out.",
        media_io_kwargs=None,
        video_pruning_rate=None,
        video_pruning_method="evs",
    ),
    refused(
        "A vision tower's attention is not quantised; leave it out.",
        mm_encoder_attn_dtype=None,
        mm_encoder_fp8_scale_path=None,
        mm_encoder_fp8_scale_save_path=None,
        mm_encoder_fp8_scale_save_margin=1.5,
        mm_encoder_fp8_scale_save_every_wrap=False,
    ),
    accepted(
        "An adapter of the embeddings or the head needs no option.",
        enable_lora_embedding_modules=False,
    ),
    refused("Adapters take the model's type; leave it out.", lora_dtype="auto"),
    refused(
        "An adapter applies whole, to the requests that name it; leave it out.",
        lora_target_modules=[],
        default_mm_loras=None,
    ),
    refused(
        "Experts, towers and classifiers take no adapter; merge it into its model.",
        max_expert_lora_rank=None,
        enable_tower_connector_lora=False,
        enable_mixed_moe_lora_format=False,
        enable_moe_shared_loras=False,
        max_lora_cls_labels=None,
    ),
]

_LOGGING = [
    {
        "disable_log_stats": row(
            False,
            becomes("log_stats_interval", True, fixed=0),
            accept("Only the server logs statistics."),
        ),
        "logging_config": row(None, refuse("Use `--log-level`, or Python's logger `octavo`.")),
        "logging_config.log_level": row(
            None, converted("log_level", lower), accept("Python's logger `octavo` has the level.")
        ),
    },
    accepted(
        "The log has a line for each HTTP request, and never a prompt.", enable_log_requests=False
    ),
    accepted(
        "The metrics and the log are always the same.",
        show_hidden_metrics_for_version=None,
        aggregate_engine_logging=False,
        enable_logging_iteration_details=False,
    ),
    refused(
        "Leave it out: docs/reference/http.md lists the metrics.",
        kv_cache_metrics=False,
        kv_cache_metrics_sample=0.01,
        custom_histogram_buckets=None,
        cudagraph_metrics=False,
        enable_mfu_metrics=False,
        enable_mm_processor_stats=False,
    ),
    refused(
        "There is no tracing or built-in profiler; use the metrics, or an outside profiler.",
        otlp_traces_endpoint=None,
        collect_detailed_traces=[],
        profiler_config=None,
        enable_layerwise_nvtx_tracing=False,
        ray_workers_use_nsight=False,
    ),
    refused(
        "Leave it out: the log names each `VLLM_` variable that has no effect.",
        fail_on_environ_validation=False,
    ),
]

ENGINE = joined(
    [
        *_MODEL,
        *_GENERATION,
        *_KERNEL_CHOICES,
        *_CACHE_AND_SCHEDULING,
        *_PARALLELISM,
        *_MEDIA_AND_ADAPTERS,
        *_LOGGING,
    ]
)

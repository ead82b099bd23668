"""The flags of vLLM's server that are not options of Octavo, each with vLLM's default."""

from octavo.core.arguments.rows import accept, accepted, becomes, joined, off, refuse, refused, row

_REQUESTS = [
    refused(
        "A request never brings a template; use `--chat-template`.",
        trust_request_chat_template=False,
    ),
    refused("Use `--mm-processor-kwargs`, for all requests.", trust_request_mm_kwargs=False),
    refused(
        "Send token ids as the `prompt` of `/v1/completions`.",
        enable_prompt_token_ids=False,
        tokens_only=False,
        enable_scale_out=False,
        mm_tensor_refs_config=None,
    ),
    refused(
        "Leave it out: an effort becomes the nearest that the template knows.",
        reasoning_effort_map=None,
        anthropic_disabled_thinking_effort="auto",
    ),
    refused("A reply's role is always `assistant`; leave it out.", response_role="assistant"),
    refused("Leave the tools out of such a request.", exclude_tools_when_tool_choice_none=False),
    refused("Choose a built-in format with `--tool-call-parser`.", tool_parser_plugin=None),
    refused("Set `strict` on each tool.", tool_strict_level="auto"),
    refused("The server runs no tools; have the client run them.", tool_server=None),
    refused("Use `--max-body-bytes` and `--max-request-tokens`.", max_tokenize_tokens=None),
    refused(
        "Read `/metrics` instead.",
        enable_per_request_metrics=False,
        enable_server_load_tracking=False,
    ),
    refused(
        "There is no such route; read the tokenizer's files.", enable_tokenizer_info_endpoint=False
    ),
    refused(
        "Cohere's API is not served; use OpenAI's or Anthropic's.",
        cohere_is_reasoning_model=True,
        cohere_format="cmd4",
    ),
    {
        "fingerprint_mode": row(
            "full",
            off("full", "hash", "none"),
            refuse("Answers carry no fingerprint of yours; leave it out."),
        )
    },
    refused("Answers carry no fingerprint of yours; leave it out.", fingerprint_value=None),
    accepted("Usage always has the details.", enable_prompt_tokens_details=False),
    accepted("Answers always carry `X-Request-Id`.", enable_request_id_headers=False),
    accepted("There is no late-interaction scoring.", enable_flash_late_interaction=True),
]

_HTTP = [
    {
        "allowed_methods": row(
            None,
            off(["*"], "*"),
            refuse("An allowed origin may use any method; restrict it in a proxy."),
        ),
        "allowed_headers": row(
            None,
            off(["*"], "*"),
            refuse("An allowed origin may send any header; restrict it in a proxy."),
        ),
        "uvicorn_log_level": row(
            "info",
            becomes("disable_uvicorn_access_log", "warning", "error", "critical", fixed=True),
            accept("`--log-level` sets the level of the whole log."),
        ),
    },
    refused(
        "Restart the server when its certificate changes, or end TLS in a proxy.",
        enable_ssl_refresh=False,
    ),
    refused("Listen on `--host` and `--port`.", uds=None),
    refused("Put that in a proxy in front of the server.", middleware=[]),
    refused("Only HTTP is served; leave it out.", grpc=False, grpc_port=None),
    refused("Raise the proxy's read timeout instead.", sse_keep_alive_interval=0),
    refused(
        "The limits on headers are fixed; leave it out, or set them in a proxy.",
        h11_max_incomplete_event_size=4194304,
        h11_max_header_count=256,
    ),
    refused("There is no `/docs`; read `/openapi.json`.", enable_offline_docs=False),
    accepted("No prompt or answer is ever logged.", max_log_len=None, enable_log_deltas=True),
    refused(
        "No answer is ever logged; record them in a proxy or the client.", enable_log_outputs=False
    ),
    accepted(
        "`--log-level` decides what is logged.",
        log_error_stack=False,
        disable_access_log_for_endpoints=None,
    ),
    accepted(
        "One process answers HTTP, and it has no plug-ins.",
        api_server_count=None,
        endpoint_plugin_stop_timeout=None,
    ),
    refused(
        "Several nodes need Ray: start a cluster, and run one server with `--distributed-"
        "executor-backend ray`.",
        headless=False,
        headless_client_handshake_address=None,
    ),
    refused(
        "One server runs all its replicas, on one port; leave it out.",
        data_parallel_supervisor_port=9256,
        dp_supervisor_probe_interval_s=5,
        dp_supervisor_probe_timeout_s=5,
        dp_supervisor_probe_failure_threshold=3,
    ),
]

SERVER = joined([*_REQUESTS, *_HTTP])

WITHOUT_SERVER = joined(
    [
        accepted(
            "Only the server reads it.", served_model_name=[], shutdown_timeout=None, log_level=None
        ),
        refused("Pass it to `LLM.chat`.", chat_template=None),
        refused("Only the server separates reasoning; leave it out.", reasoning_parser=None),
        refused("Set `HF_TOKEN`.", hf_token=None),
    ]
)
"""Engine arguments that only `octavo serve` has, as `LLM` and the other commands take them."""

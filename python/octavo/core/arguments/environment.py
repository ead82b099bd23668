"""The environment variables that stand for options. Any other `VLLM_` variable has no effect."""

from typing import Any

from octavo.core.arguments.rows import (
    Table,
    becomes,
    converted,
    joined,
    lower,
    off,
    refused,
    row,
)

READ_ELSEWHERE = "VLLM_API_KEY"


def _gibibytes(value: Any) -> int:
    return int(float(value) * 2**30)


_HONOURED: Table = {
    "OCTAVO_HOST": row(None, converted("host", str)),
    "VLLM_LOGGING_LEVEL": row(None, converted("log_level", lower)),
    "VLLM_LOG_STATS_INTERVAL": row(None, becomes("log_stats_interval")),
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": row(False, becomes("enable_lora_routes", True, fixed=True)),
    "VLLM_SERVER_DEV_MODE": row(False, becomes("enable_training_routes", True, fixed=True)),
    "VLLM_BATCH_INVARIANT": row(False, becomes("batch_invariant", True, fixed=True)),
    "VLLM_CPU_KVCACHE_SPACE": row(
        None, off(0), converted("kv_cache_memory_bytes", _gibibytes, "The variable is in GiB.")
    ),
    "VLLM_ENABLE_RESPONSES_API_STORE": row(
        True, off(True), becomes("max_stored_bytes", False, fixed=0)
    ),
    "VLLM_IMAGE_FETCH_TIMEOUT": row(None, becomes("media_fetch_timeout")),
    "VLLM_MAX_IMAGE_PIXELS": row(None, becomes("max_image_pixels")),
    "VLLM_MAX_AUDIO_DECODE_DURATION_S": row(None, becomes("max_audio_seconds")),
    "VLLM_HTTP_MAX_REQUEST_BODY_SIZE": row(None, becomes("max_body_bytes")),
    "VLLM_MAX_N_SEQUENCES": row(None, becomes("max_n")),
    "VLLM_MAX_COMPLETION_PROMPTS": row(None, becomes("max_prompts")),
    "VLLM_MAX_STOP_STRINGS": row(None, becomes("max_stop_strings")),
    "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS": row(None, becomes("step_timeout")),
}

ENVIRONMENT = joined(
    [
        _HONOURED,
        refused(
            "Unset it, download the model, and name its folder.",
            VLLM_USE_MODELSCOPE=False,
            VLLM_MODEL_REDIRECT_PATH=None,
        ),
        refused(
            "Unset it: a redirect is followed only to a host in `allowed_media_domains`.",
            VLLM_MEDIA_URL_ALLOW_REDIRECTS=True,
        ),
        refused(
            "Unset it, and use `max_media_bytes` and `--max-body-bytes`.",
            VLLM_MAX_MEDIA_DOWNLOAD_SIZE_MB=None,
            VLLM_MAX_MEDIA_REQUEST_DOWNLOAD_SIZE_MB=None,
            VLLM_MAX_AUDIO_CLIP_FILESIZE_MB=None,
        ),
        refused(
            "Unset it, and list the names in `--served-model-name`.",
            VLLM_SKIP_MODEL_NAME_VALIDATION=False,
        ),
        refused("Unset it: vLLM's plug-ins do not load here.", VLLM_PLUGINS=None),
    ]
)

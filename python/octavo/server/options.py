"""The options of the server, beside those of its engine."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from msgspec import DecodeError, Meta, Struct, json

from octavo.core.options import OptionGroup, option
from octavo.core.validation import InvalidValue, Positive
from octavo.frontend.parsers.formats import ToolParserName
from octavo.frontend.parsers.reasoning import ReasoningParserName

_Seconds = Annotated[float, Meta(ge=0, le=1e6)]
# `--api-key $UNSET` must not leave the server open.
_Keys = Annotated[tuple[Annotated[str, Meta(min_length=1)], ...], Meta(min_length=1)]


@dataclass(frozen=True)
class ApiOptions(OptionGroup):
    """How requests are read, over HTTP or from a batch file."""

    served_model_name: tuple[str, ...] = option(
        (), "The names that requests may give as their model. Default: the model as you named it."
    )
    chat_template: str | None = option(
        None, "A Jinja file, or the template itself. Default: the tokenizer's."
    )
    default_chat_template_kwargs: dict[str, Any] | None = option(
        None, 'Variables for the template, as in {"enable_thinking": false}. A request\'s own win.'
    )
    tool_call_parser: ToolParserName | None = option(
        None, "How the model writes tool calls. Default: as its chat template and tokens show."
    )
    enable_auto_tool_choice: bool = option(
        True, "Let the model choose whether to call a tool. Without it, such requests are refused."
    )
    reasoning_parser: ReasoningParserName | None = option(
        None,
        "How the model marks its reasoning; none leaves that in the content. Default: as its chat "
        "template and tokens show.",
    )
    return_tokens_as_token_ids: bool = option(
        False, "The default of the requests' field of this name: logprobs name a token token_id:N."
    )
    enable_force_include_usage: bool = option(
        False, "Every stream ends with its usage. Each chunk of a chat or completion has it too."
    )
    lora_modules: tuple[str, ...] = option(
        (), "Adapters, each as name=path. A request chooses one by giving its name as the model."
    )
    enable_lora_routes: bool = option(
        False, "Let clients load and unload adapters, from any folder or Hub id that they name."
    )
    max_body_bytes: Positive = option(16 << 20, "The largest request body.")
    max_n: Positive = option(128, "The most samples that a request may ask for, as n.")
    max_prompts: Positive = option(1024, "The most prompts in one request.")
    max_stop_strings: Positive = option(64, "The most stop strings in one request.")
    max_request_tokens: Positive = option(
        1 << 23,
        "The most tokens in one request's prompts and lists, where a prompt's tokens count again "
        "for each sample and each logprob.",
    )
    max_stored_bytes: Annotated[int, Meta(ge=0)] = option(
        256 << 20, "The memory for what /v1/responses stores, over all keys. 0 stores nothing."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self.adapters()  # A mistake is found before the model loads.

    def adapters(self) -> list["NamedAdapter"]:
        return list(map(_named_adapter, self.lora_modules))


class NamedAdapter(Struct, forbid_unknown_fields=True):
    """One entry of `--lora-modules`: the model name that chooses an adapter, and its location."""

    name: str
    path: str
    base_model_name: str | None = None
    """Accepted as in vLLM, and not used: an adapter's base is always the served model."""


def _named_adapter(given: str) -> NamedAdapter:
    with suppress(DecodeError):
        name, _, path = given.partition("=")
        is_json = given.startswith("{")
        adapter = json.decode(given, type=NamedAdapter) if is_json else NamedAdapter(name, path)
        if adapter.name and adapter.path:
            return adapter
    raise InvalidValue(
        f'--lora-modules takes name=path or {{"name": ..., "path": ...}}, not {given!r}; a model '
        f"must come before this flag",
        "lora_modules",
    )


@dataclass(frozen=True)
class HttpOptions(OptionGroup):
    """Where the server listens, whom it lets in, and how long it waits."""

    host: str = option(
        "127.0.0.1", "The address to listen on, or $OCTAVO_HOST. 0.0.0.0 is every interface."
    )
    port: Annotated[int, Meta(ge=0, le=65535)] = option(8000, "0 takes a free port, and logs it.")
    metrics_port: Annotated[int, Meta(ge=0, le=65535)] | None = option(
        None, "Serve /metrics on this port of the same host, with no key, and not beside the API."
    )
    api_key: _Keys | None = option(
        None,
        "Every route but /health and /ready needs one of these. "
        "Default: $OCTAVO_API_KEY or $VLLM_API_KEY, or else none is needed.",
    )
    enable_training_routes: bool = option(
        False, "Let clients pause the server, put it to sleep, and replace its weights."
    )
    root_path: str = option("", "The path under which a proxy publishes the server.")
    allowed_origins: tuple[str, ...] = option(
        (), "The origins whose pages may call the server from a browser, or *."
    )
    allow_credentials: bool = option(
        False, "Those pages may send cookies and client certificates. Each origin must be named."
    )
    ssl_keyfile: str | None = option(None, "The private key, if it is not in the certificate file.")
    ssl_certfile: str | None = option(None, "Serve HTTPS with this certificate, in PEM.")
    ssl_ca_certs: str | None = option(None, "The authorities that sign clients' certificates.")
    ssl_cert_reqs: Annotated[int, Meta(ge=0, le=2)] = option(
        0, "1 checks a client's certificate if it has one, and 2 requires one."
    )
    ssl_ciphers: str | None = option(None, "The ciphers for TLS 1.2, in OpenSSL's notation.")
    disable_fastapi_docs: bool = option(False, "Serve no /openapi.json.")
    disable_uvicorn_access_log: bool = option(False, "Log no line for each request.")
    log_level: Literal["debug", "info", "warning", "error", "critical"] = option(
        "info", "info logs a line for each request, and the statistics."
    )
    log_stats_interval: _Seconds = option(10.0, "Seconds between lines of statistics. 0 for none.")
    max_open_sequences: Positive = option(
        4096, "The most sequences running or waiting. A request beyond them gets a 429."
    )
    step_timeout: Annotated[float, Meta(ge=1, le=1e6)] = option(
        300.0, "An engine that finishes no step in this many seconds is restarted."
    )
    shutdown_timeout: _Seconds = option(30.0, "Seconds that open requests get after SIGTERM.")

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in "ssl_keyfile", "ssl_ca_certs", "ssl_cert_reqs", "ssl_ciphers":
            if getattr(self, name) and not self.ssl_certfile:
                raise InvalidValue(f"{name} needs ssl_certfile too", name)
        if self.ssl_cert_reqs and not self.ssl_ca_certs:
            raise InvalidValue("ssl_cert_reqs needs ssl_ca_certs too", "ssl_cert_reqs")
        if self.port and self.metrics_port == self.port:
            raise InvalidValue("metrics_port must differ from port, or be left out", "metrics_port")
        origins = self.origins()  # A mistake is found before the model loads.
        if self.allow_credentials and {"*", "null"} & set(origins):
            raise InvalidValue(
                "allow_credentials would let any page act as its visitor; drop it, or name each "
                "origin in allowed_origins",
                "allow_credentials",
            )

    def keys(self) -> tuple[str, ...]:
        """The API keys, from the flag or else the environment."""
        from_environment = os.environ.get("OCTAVO_API_KEY") or os.environ.get("VLLM_API_KEY")
        return self.api_key or ((from_environment,) if from_environment else ())

    def origins(self) -> list[str]:
        """The allowed origins, as browsers spell them."""
        return [_origin(each) for given in self.allowed_origins for each in _listed(given)]


def _listed(given: str) -> list[str]:
    """The origins in one value, which may be a JSON list, as vLLM takes them."""
    with suppress(DecodeError):
        return json.decode(given, type=list[str])
    return [given]


def _origin(given: str) -> str:
    origin = re.sub(r"(?<!/)/$", "", given.lower())
    if not re.fullmatch(r"\*|null|[a-z][a-z0-9+.-]*://[^\s/*,]*", origin):
        raise InvalidValue(
            f"--allowed-origins takes * or origins such as https://app.example:8443, not "
            f"{given!r}; a model must come before this flag",
            "allowed_origins",
        )
    return origin.removesuffix(":443" if origin.startswith("https:") else ":80")

"""`octavo serve --dry-run`: the checks of a start that need no weights, and what they found."""

from collections.abc import Iterator
from dataclasses import fields
from pathlib import Path
from typing import Any

import yaml

from octavo.cli.terminal import show
from octavo.core.options import EngineOptions
from octavo.core.validation import InvalidValue
from octavo.executor.processes import check_gpus
from octavo.frontend.inputs.defaults import GenerationDefaults
from octavo.frontend.inputs.lora import Adapters
from octavo.frontend.inputs.processors import create_processor
from octavo.frontend.pinning import pinned
from octavo.frontend.tokenization.tokenizer import Tokenizer
from octavo.layers.collectives import ParallelState
from octavo.models.inspection import inspect_model
from octavo.models.transforms.lora_check import AdapterChecker
from octavo.runner.device import resolve_device
from octavo.runner.model_shard import ModelShard
from octavo.server.launch import check_certificate
from octavo.server.options import ApiOptions, HttpOptions
from octavo.server.service import set_chat_template
from octavo.weights.location import split_name
from octavo.weights.repository import Repository


def dry_run(engine: EngineOptions, api: ApiOptions, http: HttpOptions) -> None:
    """Print the options that differ from their defaults as a config file, under the findings."""
    check_certificate(http)
    scheme = "https" if http.ssl_certfile else "http"
    host = f"[{http.host}]" if ":" in http.host else http.host
    findings = [_check_device(engine), *_check_model(pinned(engine), api)]
    findings.append(f"Address: {scheme}://{host}:{http.port}, {_keys(http)}")
    settings = {"model": engine.model.model} | dict(_changed(*vars(engine).values(), api, http))
    settings.pop("api-key", None)
    show("".join(f"# {each}\n" for each in findings), end="")
    show(yaml.safe_dump(settings, sort_keys=False, allow_unicode=True), end="")


def _check_device(engine: EngineOptions) -> str:
    parallel = engine.parallel
    ranks = parallel.all_ranks
    if parallel.distributed_executor_backend == "ray":
        return f"Device: {ranks} of a Ray cluster's, which were not checked"
    check_gpus(device := resolve_device(engine.device.device), ranks)
    return f"Device: {device}" + f", {ranks} ranks" * (ranks > 1)


def _check_model(engine: EngineOptions, api: ApiOptions) -> Iterator[str]:
    repository = Repository(engine.model)
    is_local = Path(split_name(engine.model.model)[0]).expanduser().is_dir()
    if not is_local and repository.gguf_sizes():
        yield "Model: found, but not checked, since a GGUF file's settings come with its weights"
        return
    model, parallel = inspect_model(engine), engine.parallel
    first = ParallelState.of(parallel)
    dtype = ModelShard(engine, first).dtype  # This refuses sizes that do not divide the model.
    tokenizer = None
    if not engine.frontend.skip_tokenizer_init:
        tokenizer = Tokenizer.load(engine.model, engine.frontend)
        if api.chat_template is not None:
            set_chat_template(tokenizer.hf, api.chat_template)
    GenerationDefaults(model, repository, tokenizer, create_processor(model, engine, tokenizer))
    check_adapter = AdapterChecker(engine).check if engine.lora.enable_lora else None
    if api.enable_lora_routes and not check_adapter:
        raise InvalidValue("--enable-lora-routes needs --enable-lora")
    for adapter in api.adapters():
        Adapters(check_adapter, engine.model.download_dir).find(adapter.path)
    commit = f", commit {engine.model.revision}" if engine.model.revision else ""
    task = "pools" if model.pooling else "generates"
    yield f"Model: {task}, {str(dtype).removeprefix('torch.')}, {model.max_length} tokens{commit}"


def _keys(http: HttpOptions) -> str:
    count = len(http.keys())
    return f"{count} API key{'s' * (count > 1)}, not shown" if count else "no API key"


def _changed(*groups: Any) -> Iterator[tuple[str, Any]]:
    for group in groups:
        for option in fields(group):
            if (value := getattr(group, option.name)) != option.default:
                yield option.name.replace("_", "-"), value

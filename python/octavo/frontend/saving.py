"""Saving a sharded checkpoint: the ranks write its weights, and this the rest."""

import shutil
import uuid
from pathlib import Path

import msgspec

from octavo.core.options import EngineOptions
from octavo.core.validation import InvalidValue
from octavo.engine.engine import Executor
from octavo.layers.collectives import Place
from octavo.runner.share import Share
from octavo.weights.sharded import MANIFEST, Manifest, shard_name

_SMALL_FILES = ".json", ".jinja", ".model", ".py", ".tiktoken", ".txt"


def save_sharded_state(executor: Executor, options: EngineOptions, to: Path, size: int) -> None:
    """It is written beside its place and then renamed, so it is there whole or not at all."""
    if options.model.load_format == "sharded_state":
        raise InvalidValue("this model is a sharded checkpoint already; copy its folder", "path")
    if to.exists() and (not to.is_dir() or any(to.iterdir())):
        raise InvalidValue(f"{to} exists and is not an empty folder; choose another", "path")
    parallel = options.parallel
    share = Share(options, Place(0, parallel.tensor_parallel_size, parallel.pipeline_parallel_size))
    draft = to.with_name(f".{to.name}.{uuid.uuid4().hex}.partial")
    draft.mkdir(parents=True)
    try:
        executor.save(str(draft), size)
        ranks = range(parallel.world_size)
        files = [sorted(file.name for file in draft.glob(shard_name(r, "*"))) for r in ranks]
        if not all(files):
            raise OSError(f"rank {files.index([])} cannot write to {to}; use a shared file system")
        _copy_small_files(share, draft)
        manifest = Manifest(
            tensor_parallel_size=parallel.tensor_parallel_size,
            stages=share.blocks_by_stage,
            quantization=share.quantization,
            files=files,
        )
        (draft / MANIFEST).write_bytes(msgspec.json.format(msgspec.json.encode(manifest)))
        draft.rename(to)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _copy_small_files(share: Share, to: Path) -> None:
    """The config, the tokenizer, and the like. Of a Hub model, those that loading it fetched."""
    config = share.repository.find("config.json")
    assert config
    for file in *config.parent.glob("*"), *config.parent.glob("*_Pooling/*"):
        if file.suffix in _SMALL_FILES and not file.name.endswith(".index.json"):
            copy = to / file.relative_to(config.parent)
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(file, copy)

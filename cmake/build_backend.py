"""scikit-build-core, which also asks for CUTLASS's headers when a CUDA build has no other copy."""

import os
import shutil
from pathlib import Path

from scikit_build_core import build
from scikit_build_core.build import *  # noqa: F403

ROOT = Path(__file__).resolve().parents[1]
CUTLASS = "nvidia-cutlass==4.2.0.0"  # The headers of the submodule's commit.


def get_requires_for_build_wheel(config_settings=None):
    return build.get_requires_for_build_wheel(config_settings) + _cutlass(config_settings)


def get_requires_for_build_editable(config_settings=None):
    return build.get_requires_for_build_editable(config_settings) + _cutlass(config_settings)


def _cutlass(config_settings):
    prefix, given = "cmake.define.", (config_settings or {}).items()
    settings = {**os.environ, **{key.removeprefix(prefix): value for key, value in given}}
    if settings.get("CUTLASS_DIR") or (ROOT / "third_party/cutlass/include").exists():
        return []
    # CMake chooses the backend, but may not be installed yet. It picks CUDA only given this tool.
    backend = settings.get("OCTAVO_BACKEND") or ("cuda" if shutil.which("nvidia-smi") else "cpu")
    return [CUTLASS] if backend == "cuda" else []

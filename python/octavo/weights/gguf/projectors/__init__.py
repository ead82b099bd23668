"""Projector (`mmproj`) files, which hold the vision tower of a model whose decoder is in another.

A projector states little of how pictures are scaled. The rest is as each family was published.
"""

from collections.abc import Callable

from octavo.weights.gguf.errors import GgufError
from octavo.weights.gguf.file import GgufFile
from octavo.weights.gguf.projectors import clip, gemma4, qwen
from octavo.weights.gguf.projectors.common import Projected
from octavo.weights.gguf.tables import Translation

_Join = Callable[[GgufFile, Translation, GgufFile], Projected]

PROJECTORS: dict[str, tuple[_Join, tuple[str, ...]]] = {
    "mlp": (clip.llava, ("llama",)),
    "idefics3": (clip.idefics3, ("llama",)),
    "gemma3": (clip.gemma3, ("gemma3",)),
    "pixtral": (clip.pixtral, ("llama", "mistral3")),
    "qwen2.5vl_merger": (qwen.qwen2_5, ("qwen2vl",)),
    "qwen3vl_merger": (qwen.qwen3, tuple(qwen.QWEN3_WRAPPERS)),
    "gemma4v": (gemma4.gemma4, ("gemma4",)),
    "gemma4uv": (gemma4.gemma4_unified, ("gemma4",)),
    "muse-glimmer": (gemma4.muse, ("muse-glimmer",)),
}
"""For each type of projector: what joins it to a decoder, and the architectures that it suits."""


def project(file: GgufFile, text: Translation, projector: GgufFile) -> Projected:
    """Join a projector to the language model in `file`."""
    if projector.architecture != "clip":
        raise GgufError(f"{projector} is not a projector; name the model's mmproj file")
    kind = projector.get("clip.vision.projector_type") or projector.get(
        "clip.projector_type", "mlp"
    )
    if kind not in PROJECTORS:
        raise GgufError(
            f"{projector} is a projector of the type {kind!r}, which Octavo does not read. It "
            f"reads: {', '.join(PROJECTORS)}."
        )
    join, architectures = PROJECTORS[kind]
    # LLaVA's states the width of CLIP's own projection, which it does not have.
    width = (
        projector.shape("mm.2.weight")[0]
        if kind == "mlp"
        else projector["clip.vision.projection_dim"]
    )
    if file.architecture not in architectures or width != file[".embedding_length"]:
        raise GgufError(f"{projector} is the projector of another model than {file}; name its own")
    return join(file, text, projector)

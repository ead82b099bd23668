"""The architectures that GGUF names, each as a function that translates a file of it."""

from collections.abc import Callable

from octavo.weights.gguf.architectures import (
    bert,
    deepseek,
    fallback,
    gemma,
    gpt,
    llama,
    qwen,
    recurrent,
)
from octavo.weights.gguf.errors import GgufError
from octavo.weights.gguf.file import GgufFile
from octavo.weights.gguf.tables import Translation

ARCHITECTURES: dict[str, Callable[[GgufFile], Translation]] = {
    name: translator
    for module in (bert, deepseek, fallback, gemma, gpt, llama, qwen, recurrent)
    for name, translator in module.ARCHITECTURES.items()
}


def check_architecture(architecture: str, file: object) -> None:
    if architecture == "clip":
        raise GgufError(f"{file} is a projector; name the language model, and pass this as mmproj")
    if architecture not in ARCHITECTURES:
        raise GgufError(
            f"{file} has the architecture {architecture!r}, which Octavo does not read from GGUF. "
            f"It reads: {', '.join(sorted(ARCHITECTURES))}."
        )


def translate(file: GgufFile) -> Translation:
    check_architecture(file.architecture, file)
    if (kind := file.get("general.type", "model")) != "model":
        raise GgufError(f"{file} is a GGUF file of the type {kind}; name the file of a model")
    if file.get("prism.hadamard.version"):
        raise GgufError(f"{file} has weights behind a Hadamard rotation; use another quantisation")
    return ARCHITECTURES[file.architecture](file)

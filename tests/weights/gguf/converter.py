"""Runs llama.cpp's converter on several folders, in one process that has its own `gguf` package.

Usage: python converter.py LLAMA_CPP_FOLDER JOBS, where JOBS is a JSON list of
[folder, file to write, whether it is the projector, the converter's options].
"""

import json
import sys
from pathlib import Path


def as_published(load):
    """transformers respells some settings, and adds others."""

    def load_published(folder, *arguments, **options):
        path = folder / "published.json"
        changes = json.loads(path.read_text()) if path.exists() else {}
        values = load(folder, *arguments, **options) | changes
        return {key: value for key, value in values.items() if changes.get(key, 0) is not None}

    return load_published


def main(tree, jobs):
    sys.path[:1] = [f"{tree}/gguf-py", tree]
    import gguf
    import transformers
    from conversion import ModelBase, ModelType, TextModel, get_model_architecture, get_model_class

    # It knows only published tokenizers, and for some families would want SentencePiece's files.
    TextModel.get_vocab_base_pre = lambda self, tokenizer: "gpt-2"
    transformers.AutoTokenizer.from_pretrained = transformers.TokenizersBackend.from_pretrained
    ModelBase.load_hparams = staticmethod(as_published(ModelBase.load_hparams))
    for folder, out, is_projector, options in json.loads(jobs):
        kind = ModelType.MMPROJ if is_projector else ModelType.TEXT
        architecture = get_model_architecture(ModelBase.load_hparams(Path(folder), False), kind)
        converter = get_model_class(architecture, mmproj=is_projector)
        converter.no_mtp = True
        model = converter(
            Path(folder), gguf.LlamaFileType.ALL_F32, Path(out), eager=True, **options
        )
        inner = getattr(model, "impl", model)
        if is_projector:  # It numbers a projector's layers only as far as the tower's blocks.
            model.tensor_map = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, 8)
        else:
            inner.set_vocab = inner._set_vocab_gpt2
        model.write()


if __name__ == "__main__":
    main(*sys.argv[1:])

"""BERT. RoBERTa's files lack the positions that no token can have, which makes them BERTs too."""

from typing import Any

from octavo.weights.gguf import undo
from octavo.weights.gguf.architectures.common import sizes
from octavo.weights.gguf.errors import GgufError
from octavo.weights.gguf.file import GgufFile
from octavo.weights.gguf.tables import Table, Translation

_OUTER: Table = {
    "token_embd": "embeddings.word_embeddings",
    "position_embd": "embeddings.position_embeddings",
    "token_types": ("embeddings.token_type_embeddings", undo.as_matrix),
    "token_embd_norm": "embeddings.LayerNorm",
    "cls": "pooler.dense",
}
_CLASSIFIER: Table = {
    "cls.output.weight": ("classifier.weight", undo.as_matrix),
    "cls.output.bias": "classifier.bias",
}
_BLOCK = {
    "attn_q": "attention.self.query",
    "attn_k": "attention.self.key",
    "attn_v": "attention.self.value",
    "attn_output": "attention.output.dense",
    "attn_output_norm": "attention.output.LayerNorm",
    "ffn_up": "intermediate.dense",
    "ffn_down": "output.dense",
    "layer_output_norm": "output.LayerNorm",
}


def bert(file: GgufFile) -> Translation:
    config = sizes(file, "bert", "BertModel") | {
        "intermediate_size": file[".feed_forward_length"],
        "max_position_embeddings": file.shape("position_embd.weight")[0],
        "type_vocab_size": (1, *file.shape("token_types.weight"))[-2],
        "layer_norm_eps": file[".attention.layer_norm_epsilon"],
    }
    if file.has("cls.output.weight"):
        config |= _classifier(file)
    return Translation(config, _OUTER, _BLOCK, "bert.", "encoder.layer", more=_CLASSIFIER)


def _classifier(file: GgufFile) -> dict[str, Any]:
    if not file.has("cls.weight"):
        raise GgufError(
            f"{file} lacks the pooler of its classifier, which the converter drops from BERT; use "
            f"the original checkpoint"
        )
    count = (1, *file.shape("cls.output.weight"))[-2]
    labels = file.get(".classifier.output_labels") or [f"LABEL_{i}" for i in range(count)]
    return {"architectures": ["BertForSequenceClassification"], "id2label": dict(enumerate(labels))}


ARCHITECTURES = {"bert": bert}

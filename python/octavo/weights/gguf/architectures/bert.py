"""BERT. RoBERTa's files lack the positions that no token can have, which makes them BERTs too."""

from octavo.weights.gguf import undo
from octavo.weights.gguf.architectures.common import sizes
from octavo.weights.gguf.file import GgufFile
from octavo.weights.gguf.tables import Table, Translation

_OUTER: Table = {
    "token_embd": "embeddings.word_embeddings",
    "position_embd": "embeddings.position_embeddings",
    # A table of one type may be stored as a vector.
    "token_types": (
        "embeddings.token_type_embeddings",
        undo.on_floats(lambda table: table.view(-1, table.shape[-1])),
    ),
    "token_embd_norm": "embeddings.LayerNorm",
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
    return Translation(config, _OUTER, _BLOCK, base="bert.", blocks="encoder.layer")


ARCHITECTURES = {"bert": bert}

"""The configs of a dense model and of a mixture of experts, at their real sizes or at toy ones."""

from typing import Any

from tools.gpu.bench import Bench

_TOY = {"vocab_size": 300, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
_TOY |= {"num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 16}
_COMMON = {"num_attention_heads": 32, "head_dim": 128, "max_position_embeddings": 32768}
_COMMON |= {"bos_token_id": 1, "eos_token_id": 2}


def llama(bench: Bench) -> dict[str, Any]:
    """Llama-3.1-8B."""
    sizes = {"vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336}
    sizes |= {"num_hidden_layers": 32, "num_key_value_heads": 8}
    kind = {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}
    return kind | _COMMON | bench.size(sizes, _TOY)


def qwen_moe(bench: Bench) -> dict[str, Any]:
    """Qwen3-30B-A3B."""
    sizes = {"vocab_size": 151936, "hidden_size": 2048, "num_hidden_layers": 48}
    sizes |= {"num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8}
    sizes |= {"moe_intermediate_size": 768}
    toy = _TOY | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    kind = {"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"]}
    return kind | _COMMON | {"norm_topk_prob": True} | bench.size(sizes, toy)

"""A small random DeepSeek-V4, and its checkpoints as they are published."""

import json
import re

import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import linear, rms_norm
from transformers import DeepseekV4Config
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests import published, tiny, tiny_heads

E8M0 = torch.float8_e8m0fnu
SIZES = tiny.LLAMA | {
    "hidden_size": 64,
    "moe_intermediate_size": 64,
    "num_hidden_layers": 4,
    "compress_ratios": [0, 4, 128, 4, 0],
    "num_hash_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "qk_rope_head_dim": 8,
    "q_lora_rank": 32,
    "o_groups": 2,
    "o_lora_rank": 32,
    "sliding_window": 20,
    # With fewer heads many scores are exactly zero, and transformers has no rule for ties.
    "index_n_heads": 16,
    "index_head_dim": 16,
    "index_topk": 6,
    "n_routed_experts": 6,
    "num_experts_per_tok": 2,
    "swiglu_limit": 1.5,
    "rms_norm_eps": 1e-3,
    "rope_scaling": {"type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64},
}
del SIZES["intermediate_size"]


def save(folder, original=True, **changes):
    """Returns transformers' model. Its table of experts names some twice for one token."""
    model = tiny.save_model(folder, DeepseekV4Config(**json.loads(json.dumps(SIZES | changes))))
    for name, buffer in model.named_buffers():
        if name.endswith("tid2eid"):
            buffer.random_(model.config.n_routed_experts)
        elif name.endswith("correction_bias"):
            buffer.normal_(std=0.3)
    model.save_pretrained(folder, save_original_format=original)
    return model


_BLOCK = {
    r"self_attn\.compressor\.indexer\.q_b_proj": "attn.indexer.wq_b",
    r"self_attn\.compressor\.indexer\.scorer": "attn.indexer",
    r"self_attn\.compressor\.indexer": "attn.indexer.compressor",
    r"compressor\.kv_norm": "compressor.norm",
    r"compressor\.gate_proj": "compressor.wgate",
    r"(attn|ffn)_hc\.": r"hc_\1_",
    r"([qo])_([ab])_proj": r"w\1_\2",
    "self_attn": "attn",
    "mlp": "ffn",
    "kv_proj": "wkv",
    "q_a_norm": "q_norm",
    "position_bias": "ape",
    "sinks": "attn_sink",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "e_score_correction_bias": "bias",
    "gate_proj": "w1",
    "down_proj": "w2",
    "up_proj": "w3",
}
_OUTSIDE = {r"^model\.": "", "embed_tokens": "embed", "lm_head": "head", r"hc_head\.hc": "hc_head"}


def as_published(state):
    """Views of transformers' tensors, under the names that vLLM reads."""
    tensors = {}
    for name, tensor in state.items():
        parts = {name: tensor}
        if stack := re.fullmatch(r"(.*\.experts)\.(gate_up|down)_proj", name):
            kinds = stack[2].split("_")
            parts = {
                f"{stack[1]}.{e}.{kind}_proj.weight": matrix
                for e, expert in enumerate(tensor)
                for kind, matrix in zip(kinds, expert.chunk(len(kinds)), strict=True)
            }
        for own, part in parts.items():
            for pattern, spelling in (_OUTSIDE | _BLOCK).items():
                own = re.sub(pattern, spelling, own)
            tensors[own] = part
    return tensors


def publish(folder, model, expert_dtype, **changes):
    """Round the model to block FP8 with `fp8`, `fp4` or `nvfp4` experts, and save it so."""
    stored = {}
    for name, tensor in as_published(model.state_dict()).items():
        module, stored[name] = name.removesuffix(".weight"), tensor.clone()
        if ".experts." in name and expert_dtype == "fp4":
            shape = 1, len(tensor), tensor.shape[1] // 32
            codes = torch.randint(256, (*shape, 16), dtype=torch.uint8)
            scales = torch.randint(121, 125, shape, dtype=torch.uint8)
            tensor.copy_(convert_moe_packed_tensors(codes, scales, dtype=torch.float32)[0].T)
            stored[name] = codes[0].flatten(1).view(torch.int8)
            stored[f"{module}.scale"] = scales[0].view(E8M0)
        elif ".experts." in name and expert_dtype == "nvfp4":
            tensors, rounded = published.nvfp4(tensor)
            tensor.copy_(rounded)
            stored |= {f"{module}.{suffix}": each.contiguous() for suffix, each in tensors.items()}
            stored[f"{module}.input_scale"] = torch.tensor(1.0)
        elif re.search(r"\.(w[qo]_[ab]|w[123]|attn\.wkv)$", module):
            scales = 2.0 ** torch.randint(-8, -5, [size // 32 for size in tensor.shape])
            each = scales.repeat_interleave(32, 0).repeat_interleave(32, 1)
            stored[name] = (tensor / each).to(torch.float8_e4m3fn)
            tensor.copy_(stored[name].float() * each)
            stored[f"{module}.scale"] = scales.to(E8M0) if expert_dtype == "fp4" else scales
    (folder / "model.safetensors").unlink()
    save_file(stored | {"mtp.0.enorm.weight": torch.ones(1)}, folder / "model.safetensors")
    fp8 = {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "scale_fmt": "ue8m0",
        "weight_block_size": [32] * 2,
    }
    config = (
        SIZES | changes | {"architectures": ["DeepseekV4ForCausalLM"], "model_type": "deepseek_v4"}
    )
    fp8 |= {"moe_quant_algo": "NVFP4"} if expert_dtype == "nvfp4" else {}
    config |= {"expert_dtype": expert_dtype[-3:], "quantization_config": fp8}
    (folder / "config.json").write_text(json.dumps(config))


class Mtp:
    """Adds a draft head to a saved model, and is its reference, as those of `tiny_heads` are.

    Its block, its collapse and its final norm are a whole model of one layer.
    """

    def __init__(self, folder, model):
        one = {"num_hidden_layers": 1, "compress_ratios": [0], "num_hash_layers": 0}
        self.model, self.own, size = (
            model,
            save(folder / "block", **one).model,
            SIZES["hidden_size"],
        )
        self.weights = {name: 1 + 0.3 * torch.randn(size) for name in ("enorm", "hnorm")}
        self.weights |= {name: 0.15 * torch.randn(size, size) for name in ("e_proj", "h_proj")}
        tensors = {f"{name}.weight": each for name, each in self.weights.items()}
        for name, tensor in as_published(self.own.state_dict()).items():
            tensors[name.removeprefix("layers.0.").replace("embed.", "emb.tok_emb.")] = tensor
        tiny_heads.add_tensors(folder, {f"mtp.0.{name}": each for name, each in tensors.items()})

    def project(self, x, kind):
        normed = rms_norm(x, x.shape[-1:], self.weights[f"{kind}norm"], SIZES["rms_norm_eps"])
        return linear(normed, self.weights[f"{kind}_proj"])

    def __call__(self, tokens, drafts):
        states = _last_streams(self.model.model, tokens[:-1])
        embeddings = self.model.model.embed_tokens(torch.tensor([tokens[1:] + drafts]))[:, :, None]
        for _ in range(len(drafts) + 1):
            length = states.shape[1]
            given = self.project(states, "h") + self.project(embeddings[:, :length], "e")
            with self.own.layers[0].register_forward_pre_hook(lambda *_, x=given: (x,)):
                states = torch.cat([states, _last_streams(self.own, [0] * length)[:, -1:]], dim=1)
        return self.model.lm_head(self.own.norm(self.own.hc_head(states)))[0, -1]


def _last_streams(decoder, tokens):
    found = []
    with decoder.hc_head.register_forward_pre_hook(lambda _, inputs: found.extend(inputs)):
        decoder(torch.tensor([tokens]), use_cache=False)
    return found[0]


def change_tensor(folder, suffix, change):
    stored = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    name = next(name for name in stored if name.endswith(suffix))
    save_file(stored | {name: change(stored[name])}, folder / "model.safetensors")

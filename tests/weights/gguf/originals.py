"""Small random models of every family, converted by llama.cpp, with transformers' answers.

`converted.tar.xz` has the results. To write it anew, with LLAMA_CPP set to llama.cpp's folder:

    python -m tests.weights.gguf.originals
"""

import copy
import json
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path
from typing import NamedTuple

import gguf
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests import tiny_gemma4, tiny_media, tiny_vision
from tests.models import test_gemma4_images as gemma4

HERE = Path(__file__).parent
ARCHIVE = HERE / "converted.tar.xz"
PROMPT = [1, *(3 + 37 * i % 250 for i in range(47))]
PICTURE = tiny_media.picture(0, 61, 38)
FULL, WINDOWED = "full_attention", "sliding_attention"


class Original(NamedTuple):
    config: dict
    """A name's first word is the model type."""
    published: dict = {}  # noqa: RUF012
    """Settings as published checkpoints spell them, for the converter. None removes one."""
    options: dict = {}  # noqa: RUF012
    """The converter's."""


def rope(**settings):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 300.0} | settings}


def layers(*kinds):
    return {"layer_types": list(kinds), "num_hidden_layers": len(kinds)}


# Every matrix is a whole number of blocks of 32 wide.
SIZES = {"vocab_size": 264, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"max_position_embeddings": 128, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
PLAIN = SIZES | {"intermediate_size": 96}
GROUPED = PLAIN | {"num_key_value_heads": 2, "rms_norm_eps": 1e-2} | rope()
LLAMA = GROUPED | {"hidden_size": 32, "head_dim": 16}
TIED = {"tie_word_embeddings": True}
EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2}
QWEN_EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
SHARED = QWEN_EXPERTS | {"shared_expert_intermediate_size": 96}
GRANITE = GROUPED | {"embedding_multiplier": 3.0, "attention_multiplier": 0.1}
GRANITE |= {"residual_multiplier": 0.4, "logits_scaling": 2.5}
GEMMA = LLAMA | {"query_pre_attn_scalar": 16, "sliding_window": 21}
GPT2 = SIZES | {"n_inner": 64, "layer_norm_epsilon": 1e-2}
FALCON = SIZES | {"ffn_hidden_size": 64, "layer_norm_epsilon": 1e-2, "num_kv_heads": 1}
DELTA_NET = LLAMA | layers("linear_attention", FULL) | rope(partial_rotary_factor=0.5)
DELTA_NET |= {"linear_num_key_heads": 2, "linear_num_value_heads": 6}
DELTA_NET |= {"linear_key_head_dim": 8, "linear_value_head_dim": 16}
MAMBA = GRANITE | layers("mamba", "attention") | {"mamba_n_heads": 8, "mamba_d_state": 8}
MAMBA |= {"mamba_n_groups": 2, "shared_intermediate_size": 96, "position_embedding_type": "nope"}
MAMBA_LAYERS = {"layer_types": ["mamba", "attention"]}
NEMOTRON = {key: LLAMA[key] for key in LLAMA.keys() - {"num_hidden_layers", "rope_parameters"}}
NEMOTRON |= {"mamba_num_heads": 8, "mamba_head_dim": 16, "ssm_state_size": 8, "n_groups": 2}
NEMOTRON |= {"layer_norm_epsilon": 1e-2, "n_routed_experts": 4, "moe_intermediate_size": 32}
NEMOTRON |= {"moe_shared_expert_intermediate_size": 64, "routed_scaling_factor": 2.5}
LFM2 = GROUPED | layers("conv", FULL) | {"norm_eps": 1e-2}
ORIGINAL = {"original_max_position_embeddings": 32}
YARN = {"rope_type": "yarn", "factor": 4.0} | ORIGINAL
GEMMA4 = LLAMA | {key: tiny_gemma4.GEMMA[key] for key in ("rope_parameters", "global_head_dim")}
GEMMA4 |= {"sliding_window": 21, "final_logit_softcapping": 3.0}
MUSE = LLAMA | layers(WINDOWED, FULL) | {"sliding_window": 21, "layer_rope_theta": [300.0, 0]}
MUSE |= {"qk_scale_factor": 1.7, "output_multiplier": 0.6, "final_logit_softcapping": 3.0}
BERT = PLAIN | {"layer_norm_eps": 1e-2}
FUSED = {"fuse_qkv": True, "fuse_gate_up_exps": True}

DECODERS = {
    "llama": Original(LLAMA | {"attention_bias": True, "mlp_bias": True}),
    "llama 3": Original(
        LLAMA
        | TIED
        | rope(
            rope_type="llama3", factor=4.0, low_freq_factor=1.0, high_freq_factor=4.0, **ORIGINAL
        ),
        options=FUSED,
    ),
    "mistral": Original(LLAMA | {"sliding_window": None} | rope(rope_type="linear", factor=2.0)),
    "ministral3": Original(
        LLAMA | rope(**YARN, mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.3)
    ),
    "mixtral": Original(LLAMA | EXPERTS),
    "qwen2": Original(GROUPED | rope(**YARN), options=FUSED),
    "qwen3": Original(LLAMA | TIED),
    "qwen2_moe": Original(GROUPED | SHARED),
    "qwen3_moe": Original(LLAMA | QWEN_EXPERTS | {"norm_topk_prob": True}),
    "granite": Original(GRANITE),
    "granitemoe": Original(GRANITE | EXPERTS | TIED),
    "gemma": Original(LLAMA | rope(rope_theta=10000.0)),
    "gemma2": Original(
        GEMMA
        | rope(rope_theta=10000.0)
        | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}
    ),
    "gemma3_text": Original(
        GEMMA
        | {"num_hidden_layers": 6}
        | {
            "rope_parameters": {
                FULL: rope(rope_type="linear", factor=2.0)["rope_parameters"],
                WINDOWED: rope(rope_theta=40.0)["rope_parameters"],
            }
        }
    ),
    "gemma4_text small": Original(
        GEMMA4
        | layers(WINDOWED, FULL, WINDOWED, FULL)
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
        | {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 264}
    ),
    "gemma4_text experts": Original(
        GEMMA4
        | layers(WINDOWED, FULL)
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
        | {"hidden_size_per_layer_input": 0, "enable_moe_block": True, "num_experts": 3}
        | {"top_k_experts": 2, "moe_intermediate_size": 32}
    ),
    "muse_glimmer": Original(tiny_gemma4.FAMILIES["muse_glimmer"] | {"text_config": MUSE}),
    "gpt_oss": Original(
        LLAMA | EXPERTS | {"sliding_window": 21} | rope(**YARN, truncate=False, beta_fast=2.0)
    ),
    "phi": Original(
        PLAIN | {"layer_norm_eps": 1e-2} | rope(rope_theta=10000.0, partial_rotary_factor=0.5)
    ),
    "phi3": Original(
        GROUPED
        | ORIGINAL
        | {"sliding_window": 21}
        | rope(
            rope_type="longrope",
            partial_rotary_factor=0.75,
            short_factor=[1.0, 1.0, 1.5, 1.5, 2.0, 2.0],
            long_factor=[1.0, 2.0, 3.0, 4.0, 5.0, 6.0],
        )
    ),
    "gpt2": Original(GPT2, {"n_ctx": 128}),
    "gpt_bigcode": Original(GPT2),
    "starcoder2": Original(GROUPED | {"norm_epsilon": 1e-2}),
    "gpt_neox": Original(
        PLAIN | {"layer_norm_eps": 1e-2} | rope(rope_theta=10000.0, partial_rotary_factor=0.5),
        {"rotary_pct": 0.5},
    ),
    "falcon 7b": Original(FALCON),
    "falcon 40b": Original(FALCON | {"new_decoder_architecture": True, "num_kv_heads": 2}),
    "qwen3_next": Original(DELTA_NET | SHARED),
    "qwen3_5_text": Original(DELTA_NET | TIED),
    "qwen3_5_moe_text": Original(DELTA_NET | SHARED, options=FUSED),
    "granitemoehybrid": Original(MAMBA | EXPERTS, MAMBA_LAYERS),
    "granitemoehybrid dense": Original(MAMBA | dict.fromkeys(EXPERTS, 0), MAMBA_LAYERS),
    "granitemoehybrid attention": Original(
        MAMBA
        | layers("attention", "attention")
        | {"num_local_experts": 0, "num_experts_per_tok": 0, "position_embedding_type": "rope"},
        {"layer_types": ["attention", "attention"]},
    ),
    "nemotron_h": Original(
        NEMOTRON | {"hybrid_override_pattern": "M-*"},
        dict.fromkeys(["num_experts_per_tok", "n_routed_experts", "n_group", "topk_group"]),
    ),
    "nemotron_h experts": Original(
        NEMOTRON | {"hybrid_override_pattern": "ME*", "moe_latent_size": 64}
    ),
    "lfm2": Original(LFM2 | {"block_multiple_of": 32, "intermediate_size": 120}),
    "lfm2_moe": Original(LFM2 | QWEN_EXPERTS | {"num_dense_layers": 1}),
    "olmo2": Original(GROUPED),
    "olmoe": Original(GROUPED | {"rms_norm_eps": 1e-5, "num_experts": 3, "num_experts_per_tok": 2}),
    "cohere2": Original(
        GROUPED | {"num_hidden_layers": 4, "sliding_window": 21, "logit_scale": 0.5},
        {"rotary_pct": 1.0, "rms_norm_eps": None},
    ),
    "stablelm": Original(
        GROUPED | {"use_qkv_bias": True} | rope(rope_theta=10000.0, partial_rotary_factor=0.5)
    ),
}
ENCODERS = {
    "bert": Original(BERT),
    "roberta": Original(BERT | {"type_vocab_size": 1, "pad_token_id": 0}),
}
GEMMA4_IMAGES = {f"gemma4_{name}": name for name in gemma4.GEMMAS} | {"muse_glimmer": "muse"}
_WITHOUT_GGUF = "glm5_next", "kimi_k25", "qwen4_moe"
_ANY_SIZE = [name for name in tiny_vision.FAMILIES if name not in _WITHOUT_GGUF]
WITH_IMAGES = "llava", "idefics3", *_ANY_SIZE, *GEMMA4_IMAGES
RERANKERS = "roberta-reranker", "qwen3-reranker"  # The converter knows the second by this name.
NAMES = *DECODERS, *ENCODERS, *RERANKERS, *(f"{name} images" for name in WITH_IMAGES)


def convert(llama_cpp, out, names=NAMES):
    """Write for each name a folder with model.gguf, expected.json and perhaps mmproj.gguf."""
    with tempfile.TemporaryDirectory() as originals:
        jobs = [job for name in names for job in prepare(name, Path(originals, name), out / name)]
        script = HERE / "converter.py"
        subprocess.run([sys.executable, script, llama_cpp, json.dumps(jobs)], check=True)


def prepare(name, folder, converted):
    """Save an original and its answers. Returns the converter's jobs."""
    converted.mkdir(parents=True)
    has_images = name.endswith(" images")
    if has_images:
        expected = _save_with_images(folder, name, converted)
    else:
        expected = (_save_reranker if name in RERANKERS else _save)(folder, name)
    (converted / "expected.json").write_text(json.dumps(expected))
    options = DECODERS[name].options if name in DECODERS else {}
    jobs = [[str(folder), str(converted / "model.gguf"), False, options]]
    if has_images and not (converted / "mmproj.gguf").exists():
        jobs.append([str(folder), str(converted / "mmproj.gguf"), True, {}])
    return jobs


def original(name):
    """transformers' model of one of `DECODERS` or `ENCODERS`."""
    values = copy.deepcopy((DECODERS | ENCODERS)[name].config)
    config = transformers.AutoConfig.for_model(name.split()[0], **values)
    auto = transformers.AutoModel if name in ENCODERS else transformers.AutoModelForCausalLM
    if config is not config.get_text_config():
        auto = transformers.AutoModelForImageTextToText
    return randomized(auto.from_config(config, attn_implementation="eager"))


def _save(folder, name):
    model, published = original(name), (DECODERS | ENCODERS)[name].published
    model.save_pretrained(folder)
    tokenizer = tiny_media.byte_tokenizer("<|im_end|>", *(f"<{i}>" for i in range(4)))
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}"
    tokenizer.save_pretrained(folder)
    if "layer_types" in published:  # For these the converter reads the file itself.
        path = folder / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | published))
    (folder / "published.json").write_text(json.dumps(published))
    if name not in ENCODERS:
        return {"logprobs": logprobs_of(model, input_ids=torch.tensor([PROMPT]))}
    modules = [{"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text('{"pooling_mode_mean_tokens": true}')
    mean = model(torch.tensor([PROMPT])).last_hidden_state[0].mean(0)
    return {"embedding": (mean / mean.norm()).tolist()}


def _save_reranker(folder, name):
    tokenizer, tokens = tiny_media.byte_tokenizer("yes", "no"), torch.tensor([PROMPT])
    if name == "qwen3-reranker":
        model = original("qwen3")
        yes, no = model(tokens).logits[0, -1, tokenizer.convert_tokens_to_ids(["yes", "no"])]
        logit = yes - no
    else:
        config = transformers.RobertaConfig(**ENCODERS["roberta"].config, num_labels=1)
        model = randomized(transformers.RobertaForSequenceClassification(config))
        logit = model(tokens).logits[0, 0]
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return {"score": logit.sigmoid().item()}


def _save_with_images(folder, name, converted):
    """Also returns the settings of these models that no GGUF file can state."""
    family, options = name.split()[0], {}
    if family in ("llava", "idefics3"):
        model, processor = getattr(tiny_media, f"save_{family}")(folder)
    elif family in GEMMA4_IMAGES:
        model, processor, options = _save_gemma4(folder, GEMMA4_IMAGES[family])
    else:
        model, processor = tiny_vision.save(folder, family)
    config = model.config
    if family == "idefics3":
        config.text_config.architectures = ["VLlama3ForCausalLM"]
    randomized(model).save_pretrained(folder)
    if family == "llava":
        _write_llava_projector(model, processor, converted / "mmproj.gguf")
    elif family == "qwen3_vl_moe":
        _republish(folder, lambda n, w: (n, w.mT if ".experts." in n else w))
    elif family == "gemma3":
        _republish(folder, lambda n, w: (n.replace("_tower.", "_tower.vision_model."), w))
        path = folder / "preprocessor_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"image_seq_length": 16}))
        kept = {
            key: getattr(config.text_config, key)
            for key in ("layer_types", "query_pre_attn_scalar")
        }
        options["hf_overrides"] = {"text_config": kept}
    if family in tiny_vision.FAMILIES and family != "gemma3":
        options["mm_processor_kwargs"] = {"size": dict(processor.image_processor.size)}
    if family == "qwen2_5_vl":
        options["hf_overrides"] = {"vision_config": {"window_size": 16}}
    text = tiny_vision.marked("Is <image> red?", processor)
    inputs = processor(text=text, images=[PICTURE], return_tensors="pt")
    expected = {"tokens": inputs["input_ids"][0].tolist(), "logprobs": logprobs_of(model, **inputs)}
    return expected | {"text": text, "options": options}


def _republish(folder, change):
    """Give each name and tensor the form that it has in published checkpoints."""
    changed = (change(*each) for each in load_file(folder / "model.safetensors").items())
    copies = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in changed}
    save_file(copies, folder / "model.safetensors")


def _save_gemma4(folder, name):
    config, processor, settings = gemma4.muse() if name == "muse" else gemma4.gemma(name)
    settings |= {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    processor.tokenizer.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    options = {"mm_processor_kwargs": {k: v for k, v in settings.items() if k.startswith("max_")}}
    if name == "muse":
        options["hf_overrides"] = {
            "text_config": {"post_norm_eps": config.text_config.post_norm_eps}
        }
    else:
        config.vision_config.rms_norm_eps = 1e-6  # The converter takes it to be.
    model = tiny_gemma4.save_config(folder, config)
    if name == "unified":
        gemma4.mask_as_in_generate(model)
    return model, processor, options


def _write_llava_projector(model, processor, path):
    """llama.cpp has only a script for this, which today's transformers cannot run.

    Like it, this leaves out the last block, and gives each MLP matrix the other's name.
    """
    writer, vision = gguf.GGUFWriter(path, "clip"), model.config.vision_config
    blocks = vision.num_hidden_layers - 1
    writer.add_vision_block_count(blocks)
    writer.add_vision_embedding_length(vision.hidden_size)
    writer.add_vision_head_count(vision.num_attention_heads)
    writer.add_vision_attention_layernorm_eps(vision.layer_norm_eps)
    writer.add_vision_image_size(vision.image_size)
    writer.add_vision_patch_size(vision.patch_size)
    writer.add_vision_image_mean(list(processor.image_processor.image_mean))
    writer.add_vision_image_std(list(processor.image_processor.image_std))
    changes = {"model.vision_tower": "v", "encoder.layers": "blk", "embeddings.": ""}
    changes |= {"model.multi_modal_projector.linear_1": "mm.0", "embedding": "embd"}
    changes |= {"model.multi_modal_projector.linear_2": "mm.2", "self_attn.": "attn_", "_proj": ""}
    changes |= {"layer_norm": "ln", "layrnorm": "ln", "mlp.fc1": "ffn_down", "mlp.fc2": "ffn_up"}
    for name, tensor in model.state_dict().items():
        for old, new in changes.items():
            name = name.replace(old, new)
        if name.startswith(("v.", "mm.")) and not name.startswith((f"v.blk.{blocks}", "v.post_")):
            writer.add_tensor(name, tensor.numpy())
    finish(writer)


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def randomized(model):
    """Matrices get only three values, so that the files compress well."""
    generator = torch.Generator().manual_seed(0)
    for name, tensor in model.state_dict().items():
        if not tensor.is_floating_point():
            continue
        levels = torch.randint(-1, 2, tensor.shape, generator=generator)
        if name.endswith("A_log"):
            tensor.copy_(torch.randint(-20, 0, tensor.shape, generator=generator) / 4)
        elif name.endswith(("put_min", "put_max")):
            tensor.copy_((1 + levels / 4) * (1 if name.endswith("max") else -1))
        elif tensor.dim() > 1:
            tensor.copy_(levels * 3 / 16)
        else:
            is_scale = name.endswith(("weight", "scale", "scalar"))
            tensor.copy_(
                0.75 * is_scale + torch.randint(-4, 5, tensor.shape, generator=generator) / 16
            )
    return model.eval().requires_grad_(False)


def logprobs_of(model, **inputs):
    """Of each token after the first."""
    rows = model(**inputs).logits[0, :-1].double().log_softmax(-1)
    return rows.gather(1, inputs["input_ids"][0, 1:, None]).flatten().round(decimals=5).tolist()


def _anonymous(member):
    return member.replace(mtime=0, uid=0, gid=0, uname="", gname="", deep=False)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as out, tarfile.open(ARCHIVE, "w:xz") as archive:
        convert(os.environ["LLAMA_CPP"], Path(out))
        for name in NAMES:
            archive.add(Path(out, name), name, filter=_anonymous)

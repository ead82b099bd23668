"""Small random draft heads, each with a reference that gives its logits without a cache.

A reference takes the tokens that the target has verified, and the drafts so far.
"""

import json
import re

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.nn.functional import linear, rms_norm, scaled_dot_product_attention, silu

from tests import tiny, tiny_gemma4, tiny_hybrids

QWEN = {
    "blocks": "mtp.layers.{}.",
    "enorm": "mtp.pre_fc_norm_embedding",
    "hnorm": "mtp.pre_fc_norm_hidden",
    "eh_proj": "mtp.fc",
    "norm": "mtp.norm",
}
NEMOTRON = {"blocks": "mtp.layers.{}.", "norm": "mtp.layers.1.final_layernorm"}
NEMOTRON |= {name: f"mtp.layers.0.{name}" for name in ("enorm", "hnorm", "eh_proj")}


def past_the_last(layer, base="model."):
    prefix = f"{base}layers.{layer}."
    names = {name: prefix + name for name in ("enorm", "hnorm", "eh_proj")}
    return names | {"blocks": prefix, "norm": f"{prefix}shared_head.norm"}


def add_tensors(folder, tensors):
    path = folder / "model.safetensors"
    save_file({n: t.clone() for n, t in (load_file(path) | tensors).items()}, path)


def target_pass(model, tokens, **inputs):
    return model(torch.tensor([tokens]), output_hidden_states=True, use_cache=False, **inputs)


def block_inputs(model, tokens, taps):
    """Each block's input, and the last one's output. Of several streams, the mean."""
    layers, found = model.get_decoder().layers, []
    hooks = [each.register_forward_pre_hook(lambda _, x: found.append(x[0])) for each in layers]
    hooks.append(layers[-1].register_forward_hook(lambda *call: found.append(call[-1])))
    target_pass(model, tokens)
    for hook in hooks:
        hook.remove()
    size = model.config.get_text_config().hidden_size
    return [found[i][0].reshape(len(tokens), -1, size).mean(1) for i in taps]


class Mtp:
    """Adds a head to a saved model. Its blocks and final norm are a whole model of `config`."""

    def __init__(self, folder, model, config, names, eps, offset=0, auto=()):
        self.model, self.eps, self.offset = model, eps, offset
        self.blocks = tiny_hybrids.save_config(folder / "blocks", config, *auto).model
        tensors, size = {}, config.get_text_config().hidden_size
        for name, tensor in load_file(folder / "blocks" / "model.safetensors").items():
            if inside := re.search(r"layers\.(\d+)\.(.*)", name):
                tensors[names["blocks"].format(inside[1]) + inside[2]] = tensor
            elif re.search(r"\.norm(_f)?\.weight", name):
                tensors[f"{names['norm']}.weight"] = tensor
        self.weights = {name: 1 - offset + 0.3 * torch.randn(size) for name in ("enorm", "hnorm")}
        self.weights["eh_proj"] = 0.15 * torch.randn(size, 2 * size)
        add_tensors(folder, tensors | {f"{names[n]}.weight": w for n, w in self.weights.items()})

    def norm(self, x, name):
        return rms_norm(x, x.shape[-1:], self.weights[name] + self.offset, self.eps)

    def inputs(self, tokens):
        """The target's embeddings and final states, and what else the head's blocks need."""
        ids = torch.tensor([tokens])
        states = self.model.model(ids, use_cache=False).last_hidden_state
        return self.model.get_input_embeddings()(ids[0]), states[0], {}

    def __call__(self, tokens, drafts):
        embeddings, states, inputs = self.inputs(tokens + drafts)
        states = states[: len(tokens) - 1]
        for _ in range(len(drafts) + 1):
            following = self.norm(embeddings[1 : len(states) + 1], "enorm")
            joined = torch.cat([following, self.norm(states, "hnorm")], dim=1)
            x = linear(joined, self.weights["eh_proj"])[None]
            cut = {name: each[..., : len(states)] for name, each in inputs.items()}
            last = self.blocks(inputs_embeds=x, use_cache=False, **cut).last_hidden_state[0, -1:]
            states = torch.cat([states, last])
        return self.model.lm_head(last)[0]


class Qwen4Mtp(Mtp):
    """A head on several streams. Its block and its last mixer are a whole model of `config`."""

    def __init__(self, folder, model, config):
        self.model, self.eps, self.offset = model, config.rms_norm_eps, 1
        self.blocks = tiny_hybrids.save_config(folder / "blocks", config).model
        saved, size = load_file(folder / "blocks" / "model.safetensors"), config.hidden_size
        own = (re.search(r"(layers\.0|hyper_connection_mixer)\..*", name) for name in saved)
        tensors = {f"mtp.{found[0]}": saved[found.string] for found in own if found}
        shapes = {"pre_fc_norm_embedding": [size], "pre_fc_norm_hidden": [config.hc_count * size]}
        shapes |= {"fc_embedding": [size, size], "fc_hidden": [size, size]}
        self.weights = {name: 0.2 * torch.randn(shape) for name, shape in shapes.items()}
        add_tensors(folder, tensors | {f"mtp.{n}.weight": w for n, w in self.weights.items()})

    @staticmethod
    def streams_of(decoder, first=None, **inputs):
        """The streams after a decoder's last block, and its output. They may start as `first`."""
        found = []
        with (
            decoder.layers[0].register_forward_pre_hook(lambda *_: first),
            decoder.layers[-1].register_forward_hook(lambda *call: found.append(call[-1])),
        ):
            output = decoder(use_cache=False, **inputs).last_hidden_state
        return found[0][0], output[0]

    def __call__(self, tokens, drafts):
        states, _ = self.streams_of(self.model.model, input_ids=torch.tensor([tokens[:-1]]))
        following = self.model.get_input_embeddings()(torch.tensor(tokens + drafts)[1:])
        added = linear(self.norm(following, "pre_fc_norm_embedding"), self.weights["fc_embedding"])
        for _ in range(len(drafts) + 1):
            normed = self.norm(states, "pre_fc_norm_hidden").unflatten(1, (-1, added.shape[1]))
            x = linear(normed, self.weights["fc_hidden"]) + added[: len(states), None]
            ignored = added[None, : len(states)]
            streams, output = self.streams_of(
                self.blocks, x.flatten(1)[None], inputs_embeds=ignored
            )
            states = torch.cat([states, streams[-1:]])
        return self.model.lm_head(output[-1])


class Eagle3:
    """Saves a head for a model of `target`'s config. `settings` go into its config.json."""

    def __init__(self, folder, model, speculators=False, embeds=False, **settings):
        self.model, target = model, model.config.get_text_config()
        self.settings = settings = {"draft_vocab_size": 150} | settings
        wide, vocabulary = target.hidden_size, target.vocab_size
        layer = {"model_type": "qwen3" if settings.pop("qwen3", False) else "llama"}
        layer |= {"hidden_size": settings.pop("hidden_size", wide), "vocab_size": vocabulary}
        layer |= {"num_hidden_layers": settings.pop("num_hidden_layers", 1), "rope_theta": 70.0}
        layer |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
        layer |= {"intermediate_size": 40, "rms_norm_eps": 1e-2, "max_position_embeddings": 8}
        layer |= {"attention_bias": settings.pop("attention_bias", False)}
        self.layer, self.normed_residual = layer, settings.get("norm_before_residual", speculators)
        blocks = target.num_hidden_layers
        self.taps = settings.get("eagle_aux_hidden_state_layer_ids", (2, blocks // 2, blocks - 3))
        self.weights = self._weights(wide, embeds)
        self.ids = torch.randperm(vocabulary)[: settings["draft_vocab_size"]].sort().values
        tensors = dict(self.weights)
        if len(self.ids) < vocabulary:
            tensors["d2t"] = self.ids - torch.arange(len(self.ids))
            tensors["t2d"] = torch.isin(torch.arange(vocabulary), self.ids)
        if speculators:
            config = {"speculators_model_type": "eagle3", "transformer_layer_config": layer}
            config |= {"architectures": ["Eagle3Speculator"], "speculators_config": {}}
        else:
            config = layer | {"architectures": ["LlamaForCausalLM"]}
            tensors = {name.replace("layers.0.", "midlayer."): t for name, t in tensors.items()}
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(config | settings))
        save_file(tensors, folder / "model.safetensors")

    def _weights(self, wide, embeds):
        layer, settings, size = self.layer, self.settings, self.layer["hidden_size"]
        shapes = {"fc": (size, len(self.taps) * wide), "norm": (size,)}
        shapes |= {"lm_head": (settings["draft_vocab_size"], size), "layers.0.hidden_norm": (size,)}
        shapes |= {"embed_tokens": (layer["vocab_size"], size)} if embeds else {}
        shapes |= {"input_norm": shapes["fc"][1:]} if settings.get("norm_before_fc") else {}
        shapes |= {
            f"fc_norm.{i}": (wide,) for i in range(len(self.taps)) if settings.get("fc_norm")
        }
        for i in range(layer["num_hidden_layers"]):
            inputs = size if i else 2 * size
            own = {"q_proj": (64, inputs), "k_proj": (32, inputs), "v_proj": (32, inputs)}
            own |= {"o_proj": (size, 64)}
            own |= {"q_norm": (16,), "k_norm": (16,)} if layer["model_type"] == "qwen3" else {}
            own = {f"self_attn.{name}": shape for name, shape in own.items()}
            own |= {"mlp.gate_proj": (40, size), "mlp.up_proj": (40, size)}
            own |= {"mlp.down_proj": (size, 40), "input_layernorm": (size,)}
            own |= {"post_attention_layernorm": (size,)}
            shapes |= {f"layers.{i}.{name}": shape for name, shape in own.items()}
        weights = {f"{n}.weight": 0.15 * torch.randn(s) + (len(s) == 1) for n, s in shapes.items()}
        biased = (n for n in shapes if layer["attention_bias"] and re.search(r"attn\.._proj", n))
        return weights | {f"{name}.bias": 0.3 * torch.randn(shapes[name][0]) for name in biased}

    def norm(self, x, name):
        weight = self.weights.get(f"{name}.weight")
        return x if weight is None else rms_norm(x, x.shape[-1:], weight, 1e-2)

    def linear(self, x, name):
        return linear(x, self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias"))

    def attention(self, x, name):
        def heads(part):
            split = self.linear(x, f"{name}.{part}_proj").unflatten(1, (-1, 16))
            return self.norm(split, f"{name}.{part}_norm").transpose(0, 1)

        def turned(x):
            angles = torch.arange(x.shape[1])[:, None] * 70.0 ** -(torch.arange(8) / 8)
            pairs = torch.complex(*x.chunk(2, dim=2)) * torch.polar(torch.ones(()), angles)
            return torch.cat([pairs.real, pairs.imag], dim=2)

        q, k, v = turned(heads("q")), turned(heads("k")), heads("v")
        mixed = scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return self.linear(mixed.transpose(0, 1).flatten(1), f"{name}.o_proj")

    def blocks(self, states, embeddings):
        for i in range(self.layer["num_hidden_layers"]):
            name = f"layers.{i}"
            x = self.norm(states if i else embeddings, f"{name}.input_layernorm")
            if not i:
                normed = self.norm(states, f"{name}.hidden_norm")
                x, states = torch.cat([x, normed], 1), normed if self.normed_residual else states
            states = states + self.attention(x, f"{name}.self_attn")
            x = self.norm(states, f"{name}.post_attention_layernorm")
            gate, up = (self.linear(x, f"{name}.mlp.{part}_proj") for part in ("gate", "up"))
            states = states + self.linear(silu(gate) * up, f"{name}.mlp.down_proj")
        return states

    def __call__(self, tokens, drafts):
        parts = self.norm(
            torch.cat(block_inputs(self.model, tokens[:-1], self.taps), 1), "input_norm"
        )
        parts = parts.chunk(len(self.taps), 1)
        parts = [self.norm(part, f"fc_norm.{i}") for i, part in enumerate(parts)]
        states, following = (
            self.linear(torch.cat(parts, 1), "fc"),
            torch.tensor(tokens + drafts)[1:],
        )
        own = self.weights.get("embed_tokens.weight")
        embeddings = (self.model.get_input_embeddings().weight if own is None else own)[following]
        for _ in range(len(drafts) + 1):
            last = self.blocks(states, embeddings[: len(states)])[-1:]
            normed = self.norm(last, "norm")
            states = torch.cat([states, normed if self.settings.get("norm_output") else last])
        logits = torch.full([self.layer["vocab_size"]], -torch.inf)
        logits[self.ids] = self.linear(normed, "lm_head")[0] * self.settings.get("logit_scale", 1)
        return logits


class Assistant:
    """Saves a Gemma 4 assistant for one of `tiny_gemma4.FAMILIES`."""

    def __init__(self, folder, model, family, **settings):
        text = tiny_gemma4.layers("wwF") | {"hidden_size": 32, "num_attention_heads": 4}
        text |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
        text |= {"num_kv_shared_layers": 3, "use_double_wide_mlp": False}
        text = tiny_gemma4.config_of(family, **text, vocab_size=model.config.vocab_size)
        kind = text.model_type.replace("text", "assistant")
        sizes = {"text_config": text, "backbone_hidden_size": model.config.hidden_size}
        config = transformers.AutoConfig.for_model(kind, **sizes, **settings)
        self.model, self.assistant = model, tiny.save_model(folder, config)
        for name, tensor in self.assistant.state_dict().items():
            if name.endswith("layer_scalar"):
                tensor.uniform_(0.5, 1.5)
            elif name.endswith("token_ordering"):
                tensor.copy_(torch.randperm(len(tensor)))
            elif name.endswith("q_norm.weight"):
                tensor.mul_(2 * len(tensor) ** -0.5)
        self.assistant.save_pretrained(folder)

    def __call__(self, tokens, drafts):
        target = target_pass(self.model, tokens[:-1], return_shared_kv_states=True)
        cache, state = dict(target.shared_kv_states), target.hidden_states[-1][:, -1:]
        seen = self.model.config.sliding_window - 1  # What transformers' cache keeps of them.
        cache[tiny_gemma4.WINDOWED] = [each[:, :, -seen:] for each in cache[tiny_gemma4.WINDOWED]]
        for token in tokens[-1], *drafts:
            embedding = self.model.get_input_embeddings()(torch.tensor([[token]]))
            output = self.assistant(
                inputs_embeds=torch.cat([embedding, state], dim=2),
                position_ids=torch.tensor([[len(tokens) - 1]]),
                shared_kv_states=cache,
            )
            state, logits = output.last_hidden_state, output.logits[0, 0]
        if self.assistant.masked_embedding:  # It gives the other tokens a logit below all.
            logits[logits == logits.min()] = -torch.inf
        return logits

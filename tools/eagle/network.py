"""An EAGLE-3 head in the form in which it is trained, and its checkpoint.

It is built to learn from little text. The state is a fixed summary of the target's, which the head
learns to carry one token on. Some attention heads only ever attend to their own token, and so
are a linear layer: that is the one way for the embedding into EAGLE-3's residual stream. The others
start out copying whatever followed the same token before.
"""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn.functional import linear, rms_norm, silu

PARTS = 96, 96, 320
"""How much of the state comes from the low, the middle and the last block."""
WIDTH, MLP_WIDTH = sum(PARTS), 1536
HEAD_SIZE, OWN_HEADS, HEADS = 96, 5, 3
THETA, TURNING = 1e12, 11
"""So large a base leaves all but a few pairs of a head's channels unturned, to match by content."""


def normed(x: Tensor) -> Tensor:
    return rms_norm(x, x.shape[-1:], eps=1e-5)


def rotated(x: Tensor, positions: Tensor) -> Tensor:
    """`[tokens, heads * size]` as `[heads, tokens, size]`, turned by Llama's rotary embedding."""
    angles = positions[:, None] * THETA ** -(torch.arange(0, HEAD_SIZE, 2) / HEAD_SIZE)
    first, second = by_head(x).chunk(2, dim=2)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=2)


def by_head(x: Tensor) -> Tensor:
    return x.unflatten(1, (HEADS, HEAD_SIZE)).transpose(0, 1)


class Network(nn.Module):
    """The head. Its logits are `table[vocabulary] @ readout(state)`, with the target's `table`."""

    def __init__(self, table: Tensor, drafted: int) -> None:
        super().__init__()
        tokens, size = table.shape
        self.table = table
        self.vocabulary = nn.Buffer(torch.zeros(drafted, dtype=torch.long))
        self.summary = nn.Buffer(torch.zeros(WIDTH, len(PARTS) * size))
        """From the target's states to the state that the head is to predict."""
        self.embedding = nn.Embedding(tokens, WIDTH, sparse=True)
        self.fc = nn.Linear(len(PARTS) * size, WIDTH, bias=False)
        self.own = nn.Linear(2 * WIDTH, OWN_HEADS * HEAD_SIZE, bias=False)
        self.query, self.key, self.value = (
            nn.Linear(2 * WIDTH, HEADS * HEAD_SIZE) for _ in range(3)
        )
        self.out = nn.Linear((OWN_HEADS + HEADS) * HEAD_SIZE, WIDTH)
        self.up = nn.Linear(WIDTH, 2 * MLP_WIDTH, bias=False)
        self.down = nn.Linear(MLP_WIDTH, WIDTH, bias=False)
        self.readout = nn.Linear(WIDTH, size, bias=False)

    def forward(
        self,
        state: Tensor,
        tokens: Tensor,
        positions: Tensor,
        earlier: tuple[Tensor, Tensor] | None,
        visible: Tensor,
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        """The next states, and the keys and values of `earlier` rows and then these.

        `visible` says which of all those each row attends to.
        """
        state = normed(state)
        x = torch.cat([normed(self.embedding(tokens)), state], dim=1)
        keys, values = rotated(self.key(x), positions), by_head(self.value(x))
        if earlier:
            keys, values = torch.cat([earlier[0], keys], 1), torch.cat([earlier[1], values], 1)
        scores = rotated(self.query(x), positions) * HEAD_SIZE**-0.5 @ keys.mT
        mixed = scores.masked_fill(~visible, -torch.inf).softmax(2) @ values
        state = state + self.out(torch.cat([self.own(x), *mixed], dim=1))
        gate, up = self.up(normed(state)).chunk(2, dim=1)
        return normed(state + self.down(silu(gate) * up)), (keys, values)

    def logits(self, state: Tensor, rows: Tensor) -> Tensor:
        """Those of the tokens that have these rows of `table`."""
        return linear(self.readout(state), rows)

    @torch.no_grad()
    def export(self, folder: Path, layers: list[int]) -> None:
        """Write the head in EAGLE-3's original format."""
        size, attention = self.table.shape[1], "midlayer.self_attn"
        unused = torch.zeros_like(self.own.weight)
        # Equal queries and keys in the pairs that turn score best at a distance of none.
        steady = torch.zeros(OWN_HEADS, HEAD_SIZE)
        steady[:, :TURNING] = 16
        gate, up = self.up.weight.chunk(2)
        tensors = {
            "embed_tokens.weight": self.embedding.weight,
            "fc.weight": self.fc.weight,
            f"{attention}.q_proj.weight": torch.cat([unused, self.query.weight]),
            f"{attention}.k_proj.weight": torch.cat([unused, self.key.weight]),
            f"{attention}.v_proj.weight": torch.cat([self.own.weight, self.value.weight]),
            f"{attention}.q_proj.bias": torch.cat([steady.flatten(), self.query.bias]),
            f"{attention}.k_proj.bias": torch.cat([steady.flatten(), self.key.bias]),
            f"{attention}.v_proj.bias": torch.cat([unused[:, 0], self.value.bias]),
            f"{attention}.o_proj.weight": self.out.weight,
            f"{attention}.o_proj.bias": self.out.bias,
            "midlayer.mlp.gate_proj.weight": gate,
            "midlayer.mlp.up_proj.weight": up,
            "midlayer.mlp.down_proj.weight": self.down.weight,
            "lm_head.weight": self._centred_head(),
            "norm.weight": torch.ones(WIDTH),
        }
        for name in "input_layernorm", "hidden_norm", "post_attention_layernorm":
            tensors[f"midlayer.{name}.weight"] = torch.ones(WIDTH)
        tensors |= {f"fc_norm.{i}.weight": torch.ones(size) for i in range(len(layers))}
        tensors = {name: each.to(torch.bfloat16, copy=True) for name, each in tensors.items()}
        tensors["d2t"] = self.vocabulary - torch.arange(len(self.vocabulary))
        tensors["t2d"] = torch.isin(torch.arange(len(self.table)), self.vocabulary)
        save_file(tensors, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(self._config(layers), indent=2))

    def _centred_head(self) -> Tensor:
        """What all rows share changes no probability, and would use up their precision."""
        rows = self.table[self.vocabulary]
        return (rows - rows.mean(0)) @ self.readout.weight

    def _config(self, layers: list[int]) -> dict[str, Any]:
        return {
            "architectures": ["LlamaForCausalLMEagle3"],
            "model_type": "llama",
            "dtype": "bfloat16",
            "vocab_size": len(self.table),
            "draft_vocab_size": len(self.vocabulary),
            "hidden_size": WIDTH,
            "target_hidden_size": self.table.shape[1],
            "intermediate_size": MLP_WIDTH,
            "num_hidden_layers": 1,
            "num_attention_heads": OWN_HEADS + HEADS,
            "head_dim": HEAD_SIZE,
            "attention_bias": True,
            "rms_norm_eps": 1e-5,
            "rope_theta": THETA,
            "eagle_aux_hidden_state_layer_ids": layers,
            "fc_norm": True,
            "norm_before_residual": True,
            "norm_output": True,
        }

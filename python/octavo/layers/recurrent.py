"""The layers that carry a state from token to token: a convolution, and the recurrences."""

import torch
from torch import Tensor

from octavo import ops
from octavo.core.cache_spec import StateSpec
from octavo.layers.base import Batch, RecurrentLayer
from octavo.weights.loader import Loader
from octavo.weights.repository import LoadError
from octavo.weights.shard_spec import WHOLE


class CausalConv(RecurrentLayer):
    """A depthwise convolution over each token and those just before it, which are its state.

    A rank holds only the channels that are the rows of its `shard`.
    """

    def __init__(
        self,
        name: str,
        channels: int,
        taps: int,
        activation: ops.Activation = "identity",
        *,
        bias: bool = False,
        dilation: int = 1,
    ) -> None:
        super().__init__()
        if taps not in ops.CONV_TAPS:
            raise LoadError(
                f"a convolution over {taps} tokens is not implemented. Octavo supports: "
                f"{ops.CONV_TAPS[0]} to {ops.CONV_TAPS[-1]}."
            )
        self.name = name
        self.channels = channels
        self.taps = taps
        self.activation = activation
        self.has_bias = bias
        self.dilation = dilation
        self.shard = WHOLE

    @property
    def held_channels(self) -> int:
        return self.shard.shape(self.channels, self.taps)[0]

    @property
    def weight_count(self) -> int:
        return self.held_channels * self.taps

    @property
    def state_spec(self) -> StateSpec:
        return StateSpec((((self.taps - 1) * self.dilation, self.held_channels),))

    def load(self, loader: Loader) -> None:
        self.weight = self.shard.of_vector(self.stored_weight(loader)[:, 0]).T.contiguous()
        self.bias = None
        if self.has_bias:
            self.bias = self.shard.of_vector(loader.vector(f"{self.name}.bias", self.channels))

    def stored_weight(self, loader: Loader) -> Tensor:
        """Every rank's channels, `[channels, 1, taps]`."""
        return loader.vector(f"{self.name}.weight", self.channels, 1, self.taps)

    def forward(
        self,
        x: Tensor,
        batch: Batch,
        input_gate: Tensor | None = None,
        output_gate: Tensor | None = None,
    ) -> Tensor:
        return ops.causal_conv(
            x,
            self.weight,
            self.bias,
            *_states_and_slots(self, batch),
            activation=self.activation,
            input_gate=input_gate,
            output_gate=output_gate,
            dilation=self.dilation,
            max_queries=batch.extent.queries,
        )


class JoinedConv(CausalConv):
    """The convolution of queries, keys and values, which a checkpoint may store as three."""

    @property
    def thirds(self) -> list[str]:
        """The names of those three weights."""
        mixer, _, module = self.name.rpartition(".")
        return [f"{mixer}.{part}_{module}.weight" for part in "qkv"]

    def stored_weight(self, loader: Loader) -> Tensor:
        if loader.checkpoint.has(f"{self.name}.weight"):
            return super().stored_weight(loader)
        shape = self.channels // 3, 1, self.taps
        return torch.cat([loader.vector(name, *shape) for name in self.thirds])


class Recurrence(RecurrentLayer):
    """A `[key_size, value_size]` state for each head, which decays at a rate that each token sets.

    `name` is the mixer's, which has the parameters as its own. A rank holds only its `heads`.
    """

    def __init__(self, name: str, heads: int, key_size: int, value_size: int) -> None:
        super().__init__()
        if not 1 <= key_size <= ops.MAX_KEY_SIZE or value_size % 2:
            raise LoadError(
                f"a recurrent state of {key_size} x {value_size} is not implemented. Octavo "
                f"supports: 1 to {ops.MAX_KEY_SIZE}, by an even head size."
            )
        self.name = name
        self.heads = range(heads)
        self.key_size = key_size
        self.value_size = value_size
        self._stored_heads = heads

    @property
    def weight_count(self) -> int:
        return 2 * len(self.heads)

    @property
    def state_spec(self) -> StateSpec:
        return StateSpec(((len(self.heads), self.key_size, self.value_size),))

    def load(self, loader: Loader) -> None:
        self.decay = self._by_head(loader, "A_log"), self._by_head(loader, "dt_bias")

    def _by_head(self, loader: Loader, parameter: str, each: int = 1) -> Tensor:
        whole = loader.vector(f"{self.name}.{parameter}", self._stored_heads * each)
        return whole[self.heads.start * each : self.heads.stop * each].clone()

    def _in_heads(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The two halves of `keys`, and `values`, as `[tokens, heads, size]`."""
        first, second = keys.unflatten(1, (2, -1, self.key_size)).unbind(1)
        return first, second, values.unflatten(1, (-1, self.value_size))


class DeltaRule(Recurrence):
    """Gated DeltaNet's recurrence: `ops.gated_delta_rule`."""

    def forward(self, qkv: Tensor, dt: Tensor, beta: Tensor, batch: Batch) -> Tensor:
        heads = self._in_heads(*qkv.tensor_split([-len(self.heads) * self.value_size], dim=1))
        states = _states_and_slots(self, batch)
        return ops.gated_delta_rule(*heads, dt, beta, *self.decay, *states).flatten(1)


class ChannelDeltaRule(Recurrence):
    """The recurrence of Kimi's delta attention (KDA), whose `dt` has a value for each key channel.

    `lower_bound` is that of a decay's logarithm, or 0 for none.
    """

    def __init__(self, name: str, heads: int, head_size: int, lower_bound: float) -> None:
        super().__init__(name, heads, head_size, head_size)
        self.lower_bound = lower_bound

    @property
    def weight_count(self) -> int:
        return len(self.heads) * (1 + self.key_size)

    def load(self, loader: Loader) -> None:
        bias = self._by_head(loader, "dt_bias", self.key_size).view(-1, self.key_size)
        self.decay = self._by_head(loader, "A_log"), bias

    def forward(self, qkv: Tensor, dt: Tensor, beta: Tensor, batch: Batch) -> Tensor:
        query, key, value = qkv.unflatten(1, (3, -1, self.key_size)).unbind(1)
        inputs = query, key, value, dt.view_as(key), beta, *self.decay
        states = _states_and_slots(self, batch)
        return ops.gated_delta_rule(*inputs, *states, lower_bound=self.lower_bound).flatten(1)


class SelectiveScan(Recurrence):
    """Mamba-2's recurrence: `ops.mamba2_scan`."""

    def __init__(
        self, name: str, heads: int, state_size: int, head_size: int, dt_limit: tuple[float, float]
    ) -> None:
        super().__init__(name, heads, state_size, head_size)
        if len(dt_limit) != 2 or not 0 <= dt_limit[0] <= dt_limit[1]:
            raise LoadError(
                f"time_step_limit {list(dt_limit)} must be a lower and an upper bound, neither "
                f"negative; mend config.json"
            )
        self.dt_limit = float(dt_limit[0]), float(dt_limit[1])

    def load(self, loader: Loader) -> None:
        super().load(loader)
        self.skip = self._by_head(loader, "D")

    def forward(self, xbc: Tensor, dt: Tensor, batch: Batch) -> Tensor:
        x, bc = xbc.tensor_split([len(self.heads) * self.value_size], dim=1)
        b, c, x = self._in_heads(bc, x)
        inputs = x, b, c, dt, *self.decay, self.skip, *_states_and_slots(self, batch)
        return ops.mamba2_scan(*inputs, dt_limit=self.dt_limit).flatten(1)


def _states_and_slots(layer: RecurrentLayer, batch: Batch) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return layer.states[0], batch.query_starts, batch.state_sources, batch.state_targets

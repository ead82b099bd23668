"""The memory behind the pool of recurrent states."""

import torch
from torch import Tensor

from octavo.layers.base import RecurrentLayer
from octavo.models.model import Model
from octavo.ops.runtime.memory import streamed_zeros


def recurrent_layers(model: Model) -> list[RecurrentLayer]:
    return [layer for layer in model.layers() if isinstance(layer, RecurrentLayer)]


class StateStorage:
    """The state tensors of one model on one device. A slot has one index in all of them."""

    def __init__(self, model: Model, device: torch.device) -> None:
        self._layers = recurrent_layers(model)
        self._device = device
        self.slot_bytes = sum(layer.state_spec.bytes for layer in self._layers)

    @property
    def pieces(self) -> list[Tensor]:
        """Each tensor of each layer, as `[slots, 1, elements]`."""
        return [pool.view(len(pool), 1, -1) for layer in self._layers for pool in layer.states]

    def allocate(self, slots: int) -> None:
        """Give each layer a pool, in place of any that it has."""
        for layer in self._layers:
            layer.bind_states([self._zeros(slots, *shape) for shape in layer.state_spec.shapes])

    def _zeros(self, *shape: int) -> Tensor:
        if self._device.type == "cpu":  # Each step streams a state whole, as it does the weights.
            return streamed_zeros(shape, torch.float32)
        return torch.zeros(shape, dtype=torch.float32, device=self._device)

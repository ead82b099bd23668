"""Parking a model's weights in host memory."""

import torch
from torch import Tensor

from octavo.layers.base import CachingLayer, RecurrentLayer
from octavo.models.model import Model
from octavo.runner.updates.in_place import leaves


class ParkedWeights:
    """The weights of a model on a GPU, moved to the host. Each tensor keeps its identity.

    A CPU's are in host memory already, and stay where they are.
    """

    def __init__(self, model: Model, device: torch.device) -> None:
        self._device = device
        layers = (x for x in model.layers() if not isinstance(x, CachingLayer | RecurrentLayer))
        held = [
            *model.parameters(),
            *(x for layer in layers for x in leaves([*vars(layer).values()])),
        ]
        self._tensors = [x for x in held if isinstance(x, Tensor) and x.device.type != "cpu"]
        for tensor in self._tensors:
            tensor.data = tensor.cpu()

    def restore(self) -> None:
        for tensor in self._tensors:
            tensor.data = tensor.to(self._device)

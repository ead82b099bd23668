"""The bodies of the routes that move weights."""

import math
from typing import Annotated, Literal

import torch
from msgspec import Meta, Struct

from octavo.server.bodies import Body

_MOST_ELEMENTS = 2**40
_Size = Annotated[int, Meta(ge=0, lt=_MOST_ELEMENTS)]


class InitInfo(Struct):
    """Where the trainer's group meets, and the server's rank in it."""

    master_address: Annotated[str, Meta(min_length=1, max_length=255)]
    master_port: Annotated[int, Meta(ge=1, le=65535)]
    rank_offset: Annotated[int, Meta(ge=1)]
    world_size: Annotated[int, Meta(le=4096)]
    backend: Literal["gloo", "nccl"] | None = None
    """By default, the one for the server's device."""
    packed: bool = False

    def __post_init__(self) -> None:
        if self.rank_offset >= self.world_size:
            raise ValueError("rank_offset must be less than world_size")
        if self.packed:
            raise ValueError("packed is not supported; broadcast each tensor by itself")


class UpdateInfo(Struct):
    """The tensors that the trainer broadcasts, in their order."""

    names: list[str]
    dtype_names: list[str]
    shapes: list[Annotated[list[_Size], Meta(max_length=8)]]

    def __post_init__(self) -> None:
        if not len(self.names) == len(self.dtype_names) == len(self.shapes):
            raise ValueError("names, dtype_names and shapes must have one length")
        if any(math.prod(shape) >= _MOST_ELEMENTS for shape in self.shapes):
            raise ValueError(f"a shape must have fewer than {_MOST_ELEMENTS} elements")
        for name in self.dtype_names:
            if not isinstance(vars(torch).get(name), torch.dtype):
                raise ValueError(f"{name!r:.40} is not the name of a dtype, as bfloat16 is")


class InitBody(Body, kw_only=True):
    init_info: InitInfo


class UpdateBody(Body, kw_only=True):
    update_info: UpdateInfo

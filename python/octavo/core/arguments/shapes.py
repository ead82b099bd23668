"""How an argument looks as a flag: its names, and how many words it takes."""

from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from octavo.core.arguments.rows import Row

Shape = Literal["switch", "value", "list", "object"]

SHORT_FLAGS = {
    "-O": "optimization_level",
    "-ac": "attention_config",
    "-asc": "api_server_count",
    "-cc": "compilation_config",
    "-dc": "diffusion_config",
    "-dcp": "decode_context_parallel_size",
    "-dp": "data_parallel_size",
    "-dpa": "data_parallel_address",
    "-dpb": "data_parallel_backend",
    "-dpe": "data_parallel_external_lb",
    "-dph": "data_parallel_hybrid_lb",
    "-dpl": "data_parallel_size_local",
    "-dpm": "data_parallel_multi_port_external_lb",
    "-dpn": "data_parallel_rank",
    "-dpp": "data_parallel_rpc_port",
    "-dpr": "data_parallel_start_rank",
    "-ep": "enable_expert_parallel",
    "-n": "nnodes",
    "-pcp": "prefill_context_parallel_size",
    "-pp": "pipeline_parallel_size",
    "-q": "quantization",
    "-r": "node_rank",
    "-sc": "speculative_config",
    "-tp": "tensor_parallel_size",
}


def flag_of(name: str) -> str:
    return f"--{name}".replace("_", "-")


def members(hint: Any) -> set[Any]:
    """The plain types that an annotation allows."""
    if get_origin(hint) is Annotated:
        return members(get_args(hint)[0])
    if get_origin(hint) in (Union, UnionType):
        return {member for each in get_args(hint) for member in members(each)}
    return {get_origin(hint) or hint}


def shape_of_hint(hint: Any) -> Shape:
    shapes: dict[Any, Shape] = {bool: "switch", tuple: "list", dict: "object"}
    return next((shapes[each] for each in members(hint) if each in shapes), "value")


def shape_of_row(row: Row) -> Shape:
    shapes: dict[Any, Shape] = {bool: "switch", list: "list"}
    return shapes.get(type(row.default), "object")

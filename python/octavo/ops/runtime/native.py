"""Loads the native module, and lets torch compile calls to its kernels.

`_C` here is that module, except that while torch is compiling, a kernel is called as
`torch.ops.octavo.NAME.native`. So every wrapper compiles, and none has to know.
"""

from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

# First, so that the module shares torch's OpenMP runtime and so its threads.
from torch.compiler import is_compiling

from octavo import _C as _module
from octavo.ops.runtime.registry import define

_NORM = "Tensor x, Tensor(r!)? residual, Tensor weight, Tensor? bias, float eps, bool center, "
_NORM += "float branch_scale"
_QUANTIZED = "Tensor(v!) values, Tensor(s!) scales, float static_scale, int zero_point"
_GATE = "Tensor(o!) out, Tensor x, Tensor gate, Tensor? weight, Activation activation, float eps, "
_GATE += "bool gate_first"
_ROW_SCALES = "Tensor slabs, Tensor? scales, Tensor? row_scales, Codes codes, int group_shift"
_SOURCE = "Tensor{1} {0}keys, Tensor? {0}values, Tensor? {0}scales, Tensor{1} {0}page_table, "
_SOURCE += "int {0}ratio, int {0}window, Tensor? {0}indices, Tensor? {0}counts"
_SEGMENTS = "Tensor parts, Tensor rows, Tensor starts"
_SHARED = "Tensor? shared, Tensor? shared_gate"
_CLAMP = "float limit, float alpha, float beta"
_SLOTS = "Tensor(s!) states, Tensor query_starts, Tensor sources, Tensor targets"
_SCALED = "Tensor(o!) out, Tensor x, Tensor weight, Tensor x_scales, Tensor weight_scales, "
_SCALED += "Tensor? bias, Tensor(w!) workspace"
_UP, _DOWN = (
    f"Tensor {m}, Tensor? {m}_scales, Tensor? {m}_row_scales, Tensor? {m}_bias, "
    f"Tensor({a}!) {m}_inputs, Tensor({b}!)? {m}_input_scales, Tensor({c}!) {m}_products"
    for m, a, b, c in (("up", *"abc"), ("down", *"def"))
)

KERNELS = {
    "embed": "Tensor(o!) out, Tensor table, Tensor ids, float scale, bool accumulate, "
    "Encoding encoding",
    "copy": "Tensor(o!) out, Tensor x, bool accumulate",
    "norm": f"Tensor(o!) out, {_NORM}",
    "mean_squares": "Tensor(o!) out, Tensor x, int split",
    "norm_by_squares": "Tensor(x!) x, Tensor squares, Tensor weight, int split, int ranks, "
    "float eps",
    "norm_streams": "Tensor(o!)? out, Tensor(s!) streams, Tensor? branch, Tensor? gates, "
    "Tensor? weight, float eps",
    "gated_sum": "Tensor(o!) out, Tensor x, Tensor gates",
    "inject_value": "Tensor(o!) out, Tensor(s!) streams, Tensor keys, Tensor value, "
    "Tensor match_weight, Tensor weight, float eps",
    "activate": "Tensor(o!) out, Tensor x, Activation activation, bool gated",
    "clamped_swiglu": f"Tensor(o!) out, Tensor x, {_CLAMP}",
    "gate": _GATE,
    "linear": "Tensor(o!) out, Tensor x, Tensor weight, Tensor? bias, Activation activation, "
    "bool gated, Encoding encoding, Tensor? order",
    "grouped_linear": "Tensor(o!) out, Tensor x, Tensor weight, Encoding encoding, Tensor? order",
    "rotate_rows": "Tensor(o!)? out, Tensor x, int norm_size, Tensor? weight, Tensor? bias, "
    "bool center, float eps, Tensor? positions, Tensor? cos_sin, int rotary_start, "
    "bool interleaved, bool inverse, Tensor(c!)? cache, Tensor? cache_scales, Tensor? slots",
    "rotate_and_cache": "Tensor(q!)? query, Tensor(k!) key, Tensor? value, Tensor? query_weight, "
    "Tensor? key_weight, float eps, Tensor? positions, Tensor? cos_sin, bool interleaved, "
    "Tensor(a!)? key_cache, Tensor(b!)? value_cache, Tensor? cache_scales, Tensor? slots, "
    "bool normalize_values",
    "attention": "Tensor(o!) out, Tensor query, Tensor key_cache, Tensor value_cache, "
    "Tensor? cache_scales, Tensor page_table, Tensor query_starts, Tensor lengths, float scale, "
    "bool causal, SymInt window, float soft_cap, Tensor? alibi_slopes, Tensor? sinks, "
    "Tensor? last_keys, SymInt max_queries, Tensor(w!)? workspace, Tensor(t!)? tickets",
    "select_entries": "Tensor(i!) indices, Tensor(c!) counts, Tensor query, Tensor? weights, "
    "Tensor keys, Tensor page_table, int ratio, Tensor query_starts, Tensor lengths, int top_k, "
    "bool expand, bool tail, Tensor(w!)? workspace",
    "attend_rows": f"Tensor(o!) out, Tensor query, {_SOURCE.format('', '')}, "
    f"{_SOURCE.format('more_', '?')}, Tensor query_starts, Tensor lengths, float scale, "
    "Tensor? sinks, SymInt max_queries, Tensor(w!)? workspace",
    "copy_pages": "Tensor(t!) target, Tensor source, Tensor pairs",
    "pool_groups": "Tensor values, Tensor? gates, Tensor? position_bias, bool overlap, "
    "Tensor? norm_weight, float eps, Tensor? cos_sin, bool step_angles, bool interleaved, "
    "bool trailing, Tensor(p!) pending, Tensor(e!) entries, Tensor positions, "
    "Tensor pending_slots, Tensor entry_slots, Tensor page_table, Tensor query_starts",
    "causal_conv": "Tensor(o!) out, Tensor x, Tensor weight, Tensor? bias, Tensor? input_gate, "
    f"Tensor? output_gate, Activation activation, int dilation, SymInt max_queries, {_SLOTS}",
    "hash_ngrams": "Tensor(o!) out, Tensor ids, Tensor multipliers, Tensor sizes, Tensor offsets, "
    f"int boundary, {_SLOTS}",
    "gather_rows": "Tensor(o!) out, Tensor table, Tensor? block_scales, Tensor ids, int first, "
    "float scale",
    "scan": "Tensor(o!) out, Tensor query, Tensor key, Tensor value, Tensor dt, Tensor? beta, "
    "Tensor a_log, Tensor dt_bias, Tensor? skip, float dt_min, float dt_max, float lower_bound, "
    f"{_SLOTS}",
    "write_streams": "Tensor(s!) streams, Tensor? branch, Tensor? gates, Tensor? projection, "
    "Tensor(p!)? sums",
    "read_streams": "Tensor(o!) out, Tensor(g!)? gates, Tensor streams, Tensor? sums, "
    "Tensor? scales, Tensor? bias, Tensor? norm_weight, float eps, float gate_eps, int iterations",
    "dense_matmul": "Tensor(o!) out, Tensor x, Tensor weight, Tensor? bias, "
    "Activation activation, bool gated",
    "mixed_matmul": f"Tensor(o!) out, Tensor x, {_ROW_SCALES}, Tensor? bias, "
    "Activation activation, bool gated, Tensor(w!) workspace, Tensor(t!) tickets",
    "unpack": f"Tensor(o!) out, {_ROW_SCALES}, bool gated, Tensor? ids",
    "activate_and_quantize": f"{_QUANTIZED}, Tensor x, Activation activation, bool gated",
    "norm_and_quantize": f"{_QUANTIZED}, {_NORM}",
    "gate_and_quantize": f"{_QUANTIZED}, {_GATE}",
    "sandwich_norm": "Tensor(o!)? out, Tensor(v!)? values, Tensor(s!)? scales, float static_scale, "
    "int zero_point, Tensor(x!) x, Tensor(r!) residual, Tensor inner_weight, Tensor? inner_bias, "
    "float inner_eps, bool inner_center, Tensor? weight, Tensor? bias, float eps, bool center, "
    "float branch_scale",
    "scaled_matmul": _SCALED,
    "split_matmul": f"{_SCALED}, Tensor(p!) partials",
    "cutlass_matmul": "Tensor(o!) out, Tensor x, Tensor weight, Tensor(w!) workspace",
    "grouped_experts": "Tensor(o!) out, Tensor x, Tensor weights, Tensor pairs, "
    f"Tensor pair_experts, Tensor(p!) places, {_UP}, {_DOWN}, Activation activation, bool gated, "
    f"{_CLAMP}, {_SHARED}, Tensor(w!) workspace",
    "gather_keys": "Tensor(k!) keys, Tensor(v!) values, Tensor key_cache, Tensor value_cache, "
    "Tensor? cache_scales, Tensor pages, SymInt first, SymInt length",
    "merge_attention": "Tensor(o!) out, Tensor(l!)? out_lse, Tensor part, Tensor part_lse, "
    "Tensor? rest, Tensor? rest_lse",
    "topk_softmax": "Tensor(w!) weights, Tensor(i!) ids, Tensor logits, bool renormalize, "
    "Tensor? expert_scales",
    "topk_sigmoid": "Tensor(w!) weights, Tensor(i!) ids, Tensor logits, Tensor? bias, int groups, "
    "int top_groups, bool renormalize, float scale",
    "topk_softplus": "Tensor(w!) weights, Tensor(i!) ids, Tensor logits, Tensor? bias, "
    "Tensor? table, Tensor? token_ids, float scale",
    "moe_align_block_size": "Tensor(p!) pairs, Tensor(b!) block_experts, Tensor(l!) length, "
    "Tensor ids, int experts, int block_size, Tensor? num_tokens",
    "fused_moe": "Tensor(o!) out, Tensor x, Tensor weights, Tensor ids, Tensor up, "
    "Encoding up_encoding, Tensor? up_order, Tensor down, Encoding down_encoding, "
    f"Tensor? down_order, Activation activation, bool gated, {_SHARED}, Tensor(h!) hidden, "
    f"Tensor? up_bias, Tensor? down_bias, {_CLAMP}, Tensor? gate, "
    "Encoding gate_encoding, Tensor? gate_order",
    "expert_matmul": f"Tensor(p!) products, Tensor x, {_ROW_SCALES}, Tensor pairs, "
    "Tensor block_experts, int tile_tokens, int tile_rows, Tensor(t!) tickets, "
    f"Activation activation, bool gated, Tensor? bias, {_CLAMP}, Tensor(o!)? out, "
    f"Tensor? weights, {_SHARED}",
    "sum_experts": "Tensor(o!) out, Tensor products, Tensor? weights, Tensor? ids, int experts, "
    f"{_SHARED}",
    "lora_shrink": f"Tensor(l!) low, Tensor x, Tensor a, {_SEGMENTS}",
    "lora_lookup": f"Tensor(l!) low, Tensor ids, SymInt entries, Tensor a, {_SEGMENTS}",
    "lora_expand": f"Tensor(o!) out, Tensor low, Tensor b, {_SEGMENTS}",
    "penalize": "Tensor(l!) logits, Tensor history, Tensor slots, Tensor prompt_lengths, "
    "Tensor lengths, Tensor repetition, Tensor presence, Tensor frequency, Tensor(c!) counts",
    "sample": "Tensor(t!) tokens, Tensor logits, Tensor temperature, Tensor min_p, Tensor top_k, "
    "Tensor top_p, Tensor seeds, Tensor positions, Tensor(h!)? history, Tensor? slots",
    "logprobs": "Tensor(l!) logprobs, Tensor(r!) ranks, Tensor(t!) top_tokens, "
    "Tensor(p!) top_logprobs, Tensor logits, Tensor targets",
}
"""Each kernel's arguments, in torch's schema language. An enum of `_C` is passed by its name."""

_ENUMS = {name: getattr(_module, name) for name in ("Activation", "Codes", "Encoding")}


def _compilable(name: str, arguments: str) -> Callable[..., None]:
    kernel = getattr(_module, name)
    declared = [argument.split() for argument in arguments.split(",")]
    enums = [_ENUMS.get(kind) for kind, _ in declared]
    schema = ", ".join(f"{'str' if kind in _ENUMS else kind} {label}" for kind, label in declared)

    def body(*args: Any) -> None:
        kernel(*[arg if enum is None else enum[arg] for enum, arg in zip(enums, args, strict=True)])

    op = define(f"{name}.native", f"({schema}) -> ()", body)
    named = tuple(i for i, enum in enumerate(enums) if enum is not None)

    def call(*args: Any) -> None:
        if is_compiling():
            op(*[arg.name if i in named else arg for i, arg in enumerate(args)])
        else:
            kernel(*args)

    return call


_C: Any = ModuleType(f"{__name__}._C")
vars(_C).update({name: value for name, value in vars(_module).items() if name[0] != "_"})
vars(_C).update({name: _compilable(name, arguments) for name, arguments in KERNELS.items()})


def build_identity() -> tuple[int, int]:
    """What tells this build of the native module from another: its file's size and time."""
    binary = Path(_module.__file__).stat()
    return binary.st_size, binary.st_mtime_ns

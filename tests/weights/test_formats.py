"""Checkpoints from the formats' own writers (fixtures/write.py), against transformers."""

import json
import random
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from octavo import ops
from octavo.core.options import ModelOptions
from octavo.models.config.hf import read_config
from octavo.ops import reference
from octavo.ops.gemm.weight_only import WeightOnlyLinear
from octavo.weights.checkpoint import open_checkpoint
from octavo.weights.formats import find_quantization
from octavo.weights.loader import Loader
from octavo.weights.repository import Repository
from tests import tiny
from tests.ops.harness import GPU_BACKENDS, Cpu, assert_close

FIXTURES = Path(__file__).parent / "fixtures"
NAMES = sorted(path.stem for path in FIXTURES.glob("*.json"))
ATTENTION, DOWN = "model.layers.0.self_attn", "model.layers.0.mlp.down_proj"
PROMPT = tiny.random_prompt(random.Random(0), 40)


class Case:
    """A random Llama with a fixture's quantised modules in place of its own."""

    def __init__(self, name, folder):
        self.folder = folder
        self.config = json.loads((FIXTURES / f"{name}.json").read_text())
        self.quantization = self.config.pop("quantization_config")
        self.model = tiny.save_model(folder, transformers.LlamaConfig(**self.config))
        self.config = json.loads((folder / "config.json").read_text())
        self.config["quantization_config"] = self.quantization
        stored = load_file(FIXTURES / f"{name}.safetensors")
        self.probes = {k[:-6]: stored.pop(k) for k in list(stored) if k.endswith(".probe")}
        dense = self.model.state_dict()
        self.tensors = {k: v for k, v in dense.items() if k[:-7] not in self.probes} | stored

    def save(self):
        (self.folder / "config.json").write_text(json.dumps(self.config))
        save_file(self.tensors, self.folder / "model.safetensors")
        return self.folder

    def rename(self, **suffixes):
        for name in list(self.tensors):
            module, _, suffix = name.rpartition(".")
            if module in self.probes and suffix in suffixes:
                self.tensors[f"{module}.{suffixes[suffix]}"] = self.tensors.pop(name)

    def weights(self, **options):
        repository = Repository(ModelOptions(str(self.save()), **options))
        cpu = torch.device("cpu")
        checkpoint = open_checkpoint(repository, torch.float32, "", {}, cpu)
        quantization = find_quantization(read_config(repository), repository)
        loader = Loader(checkpoint, torch.float32, cpu, quantization)
        return {m: loader.linear(m, *self.model.get_submodule(m).weight.shape) for m in self.probes}

    def check(self, make_llm, **options):
        for module, weight in self.weights().items():
            dense = ops.dequantize(weight)
            probe = dense.double() @ torch.arange(dense.shape[1]).double().cos()
            torch.testing.assert_close(probe, self.probes[module], rtol=0, atol=1e-5)
            self.model.get_submodule(module).weight.data.copy_(dense)
        # This level rounds inputs to 16 bits for any weights, so the usual tolerance holds.
        with Cpu("portable").selected():
            llm = make_llm(self.folder, dtype="float32", **options)
            tiny.assert_matches_transformers(llm, self.model, PROMPT, max_tokens=4)


@pytest.fixture
def case(tmp_path):
    return lambda name: Case(name, tmp_path)


@pytest.mark.parametrize("name", NAMES)
def test_matches_the_writer_and_transformers(case, make_llm, name):
    case(name).check(make_llm)


@pytest.mark.parametrize("name", NAMES)
def test_dummy_weights_have_the_form_of_real_ones(case, make_llm, name):
    case = case(name)
    for real, dummy in zip(
        case.weights().values(), case.weights(load_format="dummy").values(), strict=True
    ):
        assert type(real) is type(dummy)
        for field in "bits", "group_size", "sparse", "type":
            assert vars(real).get(field) == vars(dummy).get(field)
    llm = make_llm(case.folder, load_format="dummy")
    (output,) = tiny.generate(llm, PROMPT, max_tokens=2, logprobs=0, ignore_eos=True)
    assert -20 < output.outputs[0].cumulative_logprob < 0


# No writer of these forms runs on a CPU here, so each is made from its twin.


def sparseml(case):
    nested = {"quant_method": "sparseml", "quantization_config": case.quantization}
    case.config["compression_config"] = nested
    del case.config["quantization_config"]["quant_method"], case.config["quantization_config"]
    for module in case.probes:
        case.tensors[f"{module}.weight_zero_point"] = torch.zeros(1, dtype=torch.int8)


def compression_config(case):
    case.config["compression_config"] = case.config.pop("quantization_config")


def not_yet_rounded(case):
    for module, weight in case.weights().items():
        case.tensors[f"{module}.weight"] = weight.dequantize()


def fp8_static(case):
    case.config["quantization_config"] = {"quant_method": "fp8", "activation_scheme": "static"}
    case.rename(input_scale="act_scale")


def fp8_block(case):
    case.config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [32, 32]}
    case.rename(weight_scale="weight_scale_inv")


def gptq_v2(case):
    case.quantization["checkpoint_format"] = "gptq_v2"
    for module in case.probes:
        case.tensors[f"{module}.qzeros"] += 0x11111111


def gptqmodel(case):
    case.quantization["meta"] = {"quantizer": ["gptqmodel:2.0"]}


def gptq_overrides(case):
    """The first rule that matches wins."""
    rules = {"+:.*mlp": {"bits": 4}, r"model\.layers\.0\.self": {"bits": 4}, "-:.*": {}}
    case.quantization.update(bits=8, dynamic=rules)


def compressed_act_order(case):
    gptq_v2(case)
    weights = {"num_bits": 4, "group_size": 32, "symmetric": False, "actorder": "group"}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    case.config["quantization_config"] = {
        "quant_method": "compressed-tensors",
        "config_groups": groups,
    }
    for module in case.probes:
        del case.tensors[f"{module}.bias"]
        shape = case.model.get_submodule(module).weight.shape
        case.tensors[f"{module}.weight_shape"] = torch.tensor(shape)
        for name in (f"{module}.{suffix}" for suffix in ("qweight", "qzeros", "scales")):
            case.tensors[name] = case.tensors[name].T.contiguous()
    case.rename(
        qweight="weight_packed",
        qzeros="weight_zero_point",
        scales="weight_scale",
        g_idx="weight_g_idx",
    )


def side_file(case):
    del case.config["quantization_config"]["quant_method"]
    (case.folder / "quantize_config.json").write_text(
        json.dumps(case.config.pop("quantization_config"))
    )


def gptq_marlin_24(case):
    gptq = {"quant_method": "gptq", "bits": 4, "group_size": 128, "checkpoint_format": "marlin_24"}
    case.config["quantization_config"] = gptq
    case.rename(weight_packed="B_24", meta="B_meta", scale_packed="s")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("name", "change", "method"),
    [
        ("w8a8-dynamic", sparseml, "sparseml"),
        ("w8a8-dynamic", compression_config, None),
        ("w8a8-dynamic", not_yet_rounded, "compressed-tensors"),
        ("fp8-tensor-kv", fp8_static, "fp8"),
        ("fp8-block", fp8_block, None),
        ("gptq-4-act-order", gptq_v2, "gptq_marlin"),
        ("gptq-4-act-order", gptqmodel, "gptq"),
        ("gptq-4-act-order", compressed_act_order, None),
        ("gptq-4", gptq_overrides, None),
        ("gptq-4", side_file, None),
        ("marlin24-4", gptq_marlin_24, "gptq_marlin_24"),
    ],
)
def test_other_spellings(case, make_llm, name, change, method):
    change(case := case(name))
    case.check(make_llm, quantization=method)


def test_awq_scales_on_an_ungated_activation(case, make_llm):
    case = case("awq")
    weights, stored, mlp = case.weights(), case.tensors, "model.layers.0.mlp"
    sizes = {key: case.config[key] for key in tiny.LLAMA if key != "head_dim"}
    model = tiny.save_model(case.folder, transformers.Starcoder2Config(**sizes))
    case.config = model.config.to_dict() | {"quantization_config": case.quantization}
    case.tensors = load_file(case.folder / "model.safetensors")
    for old, new in (f"{mlp}.up_proj", f"{mlp}.c_fc"), (DOWN, f"{mlp}.c_proj"):
        del case.tensors[f"{new}.weight"]
        case.tensors |= {k.replace(old, new): v for k, v in stored.items() if k.startswith(old)}
        model.get_submodule(new).weight.data.copy_(weights[old].dequantize())
    case.tensors[f"{mlp}.act.scales"] = scales = torch.rand(96) + 0.5
    model.get_submodule(mlp).act.register_forward_hook(lambda _, __, out: out / scales)
    with Cpu("portable").selected():
        tiny.assert_matches_transformers(make_llm(case.save(), dtype="float32"), model, PROMPT, 2)


@pytest.mark.parametrize("name", [name for name in NAMES if "fp4" in name])
def test_four_bit_floats_keep_their_size_and_a_scale_that_is_nan_is_refused(case, name):
    case = case(name)
    weight = case.weights()[DOWN]
    assert weight.type == name[-5:].upper() and weight.values.nbytes <= len(weight) * 72
    case.tensors[f"{DOWN}.weight_scale"].view(torch.uint8)[3, 1] = 255
    with pytest.raises(ValueError, match=f"{DOWN}.weight_scale holds .*NaN"):
        case.weights()


def test_static_input_scales_reach_the_weight(case):
    case = case("w8a8-static-asymmetric")
    scale, zero = (case.tensors[f"{DOWN}.input_{part}"].item() for part in ("scale", "zero_point"))
    assert case.weights()[DOWN].inputs == ops.InputScaling(scale, zero, symmetric=False)


@pytest.mark.parametrize("name", NAMES)
def test_a_missing_or_misshapen_tensor_is_refused_by_name(case, name):
    case = case(name)
    optional = ("bias", "row_offsets") if "act-order" in name else ("bias", "row_offsets", "g_idx")
    optional += ("input_scale", "input_global_scale") if "fp4" in name else ()
    for key in [k for k in case.tensors if k.startswith(DOWN) and not k.endswith(optional)]:
        tensor = case.tensors.pop(key)
        with pytest.raises(ValueError, match=DOWN):
            case.weights()
        case.tensors[key] = torch.cat([torch.atleast_1d(tensor)] * 2)
        with pytest.raises(ValueError, match=key):
            case.weights()
        case.tensors[key] = tensor


@pytest.mark.parametrize(
    ("name", "changes", "options", "message"),
    [
        ("awq", {"quant_method": "bitsandbytes"}, {}, "bitsandbytes"),
        ("awq", {"version": "gemv"}, {}, "gemv"),
        ("awq", {}, {"quantization": "gptq"}, "already quantised with awq"),
        ("gptq-4", {"bits": 3}, {}, "bits"),
        ("gptq-4", {"checkpoint_format": "bitblas"}, {}, "bitblas"),
        ("gptq-4", {"dynamic": {"-:.*down": {}}}, {}, f"{DOWN}.qweight"),
        ("w4a16", {"format": "mxfp6-pack-quantized"}, {}, "mxfp6"),
        ("modelopt-nvfp4", {"quant_algo": "NVFP4_SVD"}, {}, "'NVFP4_SVD' is not a scheme"),
        ("modelopt-nvfp4", {"group_size": 32}, {}, "NVFP4 in groups of 32"),
        ("modelopt-nvfp4", {"quant_algo": "MXFP4", "group_size": 32}, {}, "weight_scale"),
        ("modelopt-nvfp4", {"ignore": ["*mlp*"]}, {}, "config leaves this layer out"),
        ("w4a16", {"transform_config": {"u": {}}}, {}, "rotations"),
        ("w4a16", {"ignore": ["re:("]}, {}, "pattern"),
        ("w8a8-dynamic", {"ignore": [DOWN]}, {}, f"{DOWN}.weight"),
    ],
)
def test_an_unknown_scheme_is_refused(case, make_llm, name, changes, options, message):
    case = case(name)
    case.quantization.update(changes)
    with pytest.raises(ValueError, match=message):
        make_llm(case.save(), **options)


@pytest.mark.parametrize(
    "names", [("k_scale", "v_scale"), ("kv_scale",), ("k_proj.k_scale", "v_proj.v_scale")]
)
def test_an_fp8_cache_uses_the_checkpoints_scales_and_the_prefix_cache(case, make_llm, names):
    case = case("fp8-tensor-kv")
    case.check(make_llm)
    stored = [case.tensors.pop(f"{ATTENTION}.{name}") for name in ("k_scale", "v_scale")]

    def run(factor):
        case.tensors |= {
            f"{ATTENTION}.{n}": s * factor for n, s in zip(names, stored, strict=False)
        }
        llm = make_llm(case.save(), dtype="float32", kv_cache_dtype="fp8")
        options = {"temperature": 0, "logprobs": 1, "prompt_logprobs": 1, "max_tokens": 4}
        first, again = (tiny.generate(llm, PROMPT, **options)[0] for _ in range(2))
        assert again.num_cached_tokens and again.outputs[0].logprobs == first.outputs[0].logprobs
        return tiny.logprob_errors(first, case.model).mean()

    # Scales that are far too small saturate the cache.
    assert 0 < run(2) < 0.1 < run(0.01)


@pytest.mark.parametrize("name", [name for name in NAMES if name not in ("bitmask", "bitmask24")])
@pytest.mark.gpu
def test_every_format_packs_for_a_gpu(case, name):
    """Those two read as dense weights, which a GPU takes as they are."""
    weights = [each for each in case(name).weights().values() if not torch.is_tensor(each)]
    with GPU_BACKENDS[0].selected() as gpu:
        for weight in weights[0], weights[-1]:
            x = torch.randn(2, weight.shape[1]).half() / 4
            packed = WeightOnlyLinear.pack(weight.to(gpu.device), None, False)
            assert_close(ops.linear(x.to(gpu.device), packed), reference.linear(x, weight))

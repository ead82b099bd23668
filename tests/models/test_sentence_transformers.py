"""The settings that sentence-transformers saves, against its own embeddings."""

import inspect
import json
import shutil

import pytest
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from torch import nn

from octavo import PoolingParams
from octavo.models.config import sentence_transformers as reading
from tests import tiny, tiny_media
from tests.models.test_embeddings import embed, save_headless
from tests.ops.harness import GPU_BACKENDS

TEXTS = ["Owls HUNT <s>at night.", "a", "The tide comes in. " * 9]
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}: {{ m.content CONTENT }}</s>{% endfor %}"
    "{{ 'Vector:' if add_generation_prompt }}"
)
TEXT, MODEL = "sentence_bert_config.json", "config_sentence_transformers.json"
FORWARD = {"method": "forward", "method_output_name": "last_hidden_state"}
PROMPTED = {"prompts": {"q": "Ask"}, "default_prompt_name": "q"}


def messages(**more):
    return {"modality_config": {"text": FORWARD, "message": FORWARD | more}}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    base, tokenizer = (
        tmp_path_factory.mktemp("base"),
        tiny_media.byte_tokenizer(single="<s> $A </s>"),
    )
    save_headless(base, "llama", tiny.LLAMA | {"vocab_size": len(tokenizer)})
    tokenizer.save_pretrained(base)
    text = modules.Transformer(str(base), max_seq_length=64)
    library = SentenceTransformer(modules=[text, modules.Pooling(48, "mean"), modules.Normalize()])
    library.save(str(base / "saved"), create_model_card=False)
    return base / "saved"


def edited(saved, folder, changes, content=""):
    shutil.copytree(saved, folder, dirs_exist_ok=True)
    (folder / "chat_template.jinja").write_text(TEMPLATE.replace("CONTENT", content))
    for name, values in changes.items():
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | values))
    return folder


def test_every_key_that_it_reads_is_classified(saved):
    for module, ours in [
        (modules.Transformer, reading.TransformerSettings),
        (modules.Pooling, reading.PoolingSettings),
        (modules.Dense, reading.DenseSettings),
        (modules.Normalize, reading.NormalizeSettings),
    ]:
        keys = {*inspect.signature(module).parameters, *module.config_keys}
        unsaved = "model_name_or_path", "init_weight", "init_bias"
        assert keys - {*ours.__struct_fields__, *unsaved} == set()
    keys = SentenceTransformer(str(saved), truncate_dim=4)._get_model_config().keys()
    assert keys - {*reading.ModelSettings.__struct_fields__, "__version__"} == set()


@pytest.mark.parametrize(
    ("changes", "content"),
    [
        ({MODEL: {"truncate_dim": 20}}, ""),
        ({TEXT: {"do_lower_case": True}, MODEL: PROMPTED}, ""),
        ({TEXT: {"processing_kwargs": {"text": {"max_length": 12}}}}, ""),
        ({"tokenizer_config.json": {"truncation_side": "left"}}, ""),
        ({TEXT: {"tokenizer_args": {"model_max_length": 12}}}, ""),
        ({TEXT: messages(format="flat"), MODEL: PROMPTED}, ""),
        ({TEXT: messages(format="structured")}, "[0].text"),
        ({TEXT: messages()}, "[0].text if m.content[0].type"),
        (
            {
                TEXT: messages()
                | {"processing_kwargs": {"chat_template": {"add_generation_prompt": True}}}
            },
            "",
        ),
        (
            {
                TEXT: messages()
                | {"processing_kwargs": {"chat_template": {"restore_suffix": False}}}
            },
            "",
        ),
    ],
)
def test_each_setting_gives_its_embedding(saved, tmp_path, make_llm, changes, content):
    folder = edited(saved, tmp_path, changes, content)
    llm = make_llm(folder, dtype="float32", skip_tokenizer_init=False)
    expected = SentenceTransformer(str(folder)).encode(TEXTS)
    assert abs(embed(llm, TEXTS, truncate_prompt_tokens=-1) - expected).max() < 1e-4
    assert abs(embed(llm, TEXTS[1]) - expected[1]).max() < 1e-4
    assert embed(llm, "a", pooling_params=PoolingParams(dimensions=30)).shape == (1, 30)


@pytest.mark.parametrize(
    ("file", "values", "name"),
    [
        (TEXT, {"transformer_task": "fill-mask"}, "transformer_task"),
        (TEXT, {"config_args": {"is_causal": False}}, "is_causal"),
        (
            TEXT,
            {"processing_kwargs": {"text": {"add_special_tokens": False}}},
            "add_special_tokens",
        ),
        (TEXT, {"modality_config": {"text": FORWARD | {"method": "encode"}}}, "method"),
        (TEXT, {"next_year": 1}, "next_year"),
        (MODEL, {"model_type": "SparseEncoder"}, "model_type"),
        ("2_Normalize/config.json", {"module_input_name": "token_embeddings"}, "module_input_name"),
    ],
)
def test_the_rest_is_refused_by_name(saved, tmp_path, make_llm, file, values, name):
    with pytest.raises(ValueError, match=f"{file} of .* not implement .*{name}"):
        make_llm(edited(saved, tmp_path, {file: values}))


def test_a_sharded_checkpoint_embeds_alike(saved, tmp_path, make_llm):
    folder = edited(saved, tmp_path / "model", {TEXT: messages(), MODEL: {"truncate_dim": 20}})
    (folder / "1_Pooling").rename(folder / "mean")
    listing = folder / "modules.json"
    listing.write_text(listing.read_text().replace("1_Pooling", "mean"))
    llm = make_llm(folder, skip_tokenizer_init=False)
    llm.save_sharded_state(tmp_path / "state")
    again = make_llm(tmp_path / "state", load_format="sharded_state", skip_tokenizer_init=False)
    assert (embed(again, TEXTS[:2]) == embed(llm, TEXTS[:2])).all()


@pytest.fixture(scope="module")
def with_head(saved, tmp_path_factory):
    """Each activation and each kind of residual, with weights in both kinds of file."""
    head = [
        modules.Dense(96, 40),
        modules.Dense(40, 40, activation_function=nn.GELU(), use_residual=True),
        modules.Dense(40, 37, activation_function=nn.ReLU(), use_residual=True),
        modules.Dense(37, 130, activation_function=nn.SiLU()),
        modules.Dense(130, 21, bias=False, activation_function=None),
    ]
    for parameter in nn.ModuleList(head).parameters():
        nn.init.normal_(parameter, std=0.2)
    text = modules.Transformer(str(saved), max_seq_length=64)
    stack = [text, modules.Pooling(48, ("mean", "lasttoken")), *head, modules.Normalize()]
    library, folder = SentenceTransformer(modules=stack), tmp_path_factory.mktemp("with_head")
    library.save(str(folder), create_model_card=False)
    (folder / "2_Dense/model.safetensors").unlink()
    head[0].save(str(folder / "2_Dense"), safe_serialization=False)
    return folder, library.encode(TEXTS)


def embedded(llm, texts=TEXTS):
    return embed(llm, texts, truncate_prompt_tokens=-1)


def test_dense_modules(with_head, make_llm):
    folder, expected = with_head
    llm = make_llm(folder, dtype="float32", skip_tokenizer_init=False)
    assert abs(embedded(llm) - expected).max() < 1e-4
    assert (embedded(llm) == [embedded(llm, text)[0] for text in TEXTS]).all()
    with pytest.raises(ValueError, match="more than the model's 21"):
        embed(llm, "a", pooling_params=PoolingParams(dimensions=22))
    dummy = make_llm(folder, load_format="dummy", skip_tokenizer_init=False)
    assert embedded(dummy).shape == expected.shape


@pytest.mark.usefixtures("threaded_ranks")
def test_dense_modules_split_over_ranks_and_saved(with_head, tmp_path, make_llm):
    folder, expected = with_head
    options = {"dtype": "float32", "skip_tokenizer_init": False, "enable_lora": True}
    options |= {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}
    llm = make_llm(folder, **options)
    assert abs(embedded(llm) - expected).max() < 1e-4
    llm.save_sharded_state(tmp_path)
    again = make_llm(tmp_path, load_format="sharded_state", **options)
    assert (embedded(again) == embedded(llm)).all()


@pytest.mark.gpu
def test_dense_modules_on_a_gpu(with_head, make_llm):
    folder, expected = with_head
    small = {"max_num_batched_tokens": 64, "num_gpu_blocks_override": 8, "max_num_seqs": 4}
    with GPU_BACKENDS[0].selected() as gpu:
        llm = make_llm(
            folder, device=gpu.device, dtype="float32", skip_tokenizer_init=False, **small
        )
        assert abs(embedded(llm, TEXTS[:2]) - expected[:2]).max() < 2e-3


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"activation_function": "torch.nn.Softplus"}, "'torch.nn.Softplus' is not implemented"),
        ({"activation_function": "acme.Tanh"}, "'acme.Tanh' is not implemented"),
        ({"module_input_name": "token_embeddings"}, "not implement .*module_input_name"),
        ({"out_features": 41}, r"linear.weight of .*2_Dense has shape \[40, 96\]"),
        ({"bias": False}, "2_Dense has 1 tensors .* such as linear.bias"),
    ],
)
def test_a_dense_module_that_cannot_run_is_refused(with_head, tmp_path, make_llm, values, message):
    with pytest.raises(ValueError, match=message):
        make_llm(edited(with_head[0], tmp_path, {"2_Dense/config.json": values}))


def test_a_dense_module_needs_its_weights_in_the_model(with_head, tmp_path, make_llm):
    folder = edited(with_head[0], tmp_path / "model", {})
    with pytest.raises(ValueError, match=r"has no 2_Dense/model\.safetensors; download"):
        make_llm(folder, load_format="safetensors")
    listing = folder / "modules.json"
    listing.write_text(listing.read_text().replace("2_Dense", "../model/2_Dense"))
    with pytest.raises(ValueError, match="a folder inside the model's"):
        make_llm(folder)

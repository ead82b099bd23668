"""The settings that sentence-transformers saves, against its own embeddings."""

import inspect
import json
import shutil

import pytest
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from octavo import PoolingParams
from octavo.models.config import sentence_transformers as reading
from tests import tiny, tiny_media
from tests.models.test_embeddings import embed, save_headless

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
        (modules.Normalize, reading.NormalizeSettings),
    ]:
        keys = {*inspect.signature(module).parameters, *module.config_keys}
        assert keys - {*ours.__struct_fields__, "model_name_or_path"} == set()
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

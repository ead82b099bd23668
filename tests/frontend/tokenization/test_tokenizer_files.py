"""A tokenizer's files, as editors save them."""

import json
import shutil

import pytest
import transformers

from octavo.core.options import FrontendOptions, ModelOptions
from octavo.frontend.tokenization.tokenizer import Tokenizer
from tests import tiny_media

MESSAGES = [{"role": "user", "content": "the hé"}]
OWN_CODE = "from transformers import {0}\nclass {1}({0}): ...\n"


def load(folder, trust_remote_code=False, **options):
    model = ModelOptions(str(folder), trust_remote_code=trust_remote_code)
    return Tokenizer.load(model, FrontendOptions(**options)).original()


@pytest.fixture
def folder(tiny_llama, tmp_path):
    shutil.copy(tiny_llama / "config.json", tmp_path)
    tokenizer = tiny_media.byte_tokenizer()
    turn = "{% for m in messages %}\n<{{ m.role }}>\n{{ m.content }}{% endfor %}"
    tokenizer.chat_template = {"default": turn, "tool_use": "Tools:\n" + turn}
    tokenizer.save_pretrained(tmp_path)
    return tmp_path


def test_marks_and_crlf_change_no_token(folder):
    def tokens(hf):
        return [hf.apply_chat_template(MESSAGES, chat_template=n) for n in ("default", "tool_use")]

    expected = tokens(transformers.AutoTokenizer.from_pretrained(folder))
    for path in filter(lambda path: path.is_file(), sorted(folder.rglob("*"))):
        path.write_text(path.read_text("utf-8"), "utf-8-sig", newline="\r\n")
        assert tokens(load(folder)) == expected, path


@pytest.mark.parametrize(
    ("kind", "files", "expected"),
    [
        ("Bert", {"vocab.txt": "the\n[UNK]\n[CLS]\n[SEP]\n[PAD]\n[MASK]\n"}, [0]),
        (
            "GPT2",
            {
                "vocab.json": '{"t": 0, "h": 1, "e": 2, "th": 3}',
                "merges.txt": "#version: 0.2\nt h\n",
            },
            [3, 2],
        ),
    ],
)
def test_marks_in_a_vocabulary_with_no_model_beside_it(tmp_path, kind, files, expected):
    files = files | {"tokenizer_config.json": json.dumps({"tokenizer_class": f"{kind}Tokenizer"})}
    for name, text in files.items():
        (tmp_path / name).write_text(text, "utf-8-sig", newline="\r\n")
    assert load(tmp_path).encode("the", add_special_tokens=False) == expected


@pytest.mark.parametrize("name", ["chat_template.jinja", "tokenizer.json", "tokenizer_config.json"])
@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le"])
def test_utf16_is_named_in_one_line(folder, name, encoding):
    (folder / name).write_text((folder / name).read_text("utf-8"), encoding)
    with pytest.raises(ValueError, match=rf"^{folder / name} is not UTF-8 [^\n]*UTF-16[^\n]*$"):
        load(folder)


def test_a_truncated_file_is_named(folder):
    (folder / "tokenizer.json").write_text('{"model": ')
    with pytest.raises(ValueError, match=r"tokenizer\.json is not valid JSON"):
        load(folder)


def test_slow_gives_a_slow_tokenizer_or_is_refused(folder, tmp_path_factory, monkeypatch):
    with pytest.raises(ValueError, match=r"no slow tokenizer .* leave tokenizer_mode out"):
        load(folder, tokenizer_mode="slow")
    other = tmp_path_factory.mktemp("other")
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(other / "cache"))
    classes = {"AutoTokenizer": ["own.Own", "quick.Quick"]}
    (other / "tokenizer_config.json").write_text(json.dumps({"auto_map": classes}))
    (other / "own.py").write_text(OWN_CODE.format("EsmTokenizer", "Own"))
    (other / "quick.py").write_text(OWN_CODE.format("PreTrainedTokenizerFast", "Quick"))
    (other / "vocab.txt").write_text("\n".join(["<unk>", "<cls>", "<pad>", "<mask>", "<eos>", "a"]))
    shutil.copy(folder / "tokenizer.json", other)
    assert type(load(other, trust_remote_code=True)).__name__ == "Quick"
    assert type(load(other, trust_remote_code=True, tokenizer_mode="slow")).__name__ == "Own"

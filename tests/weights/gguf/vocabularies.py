"""Small vocabularies of every kind, and the ids that llama.cpp gives awkward texts with them.

`vocabularies.json.xz` has both. To write it anew, with LLAMA_CPP set to a built llama.cpp:

    python -m tests.weights.gguf.vocabularies
"""

import ctypes
import json
import lzma
import os
import random
import subprocess
import tempfile
from pathlib import Path

import gguf
import tokenizers
from tokenizers import models, pre_tokenizers, trainers

from octavo.frontend.tokenization.gguf.splitting import SPLITTINGS

HERE = Path(__file__).parent
RECORD = HERE / "vocabularies.json.xz"
SPACE = "\u2581"
_PIECES = (
    *("Hello", " world", "HTTPServer", "camelCase", " the", "a", "I", "_x", "don't", "WE'LL", "'s"),
    *(" ", "  ", "   ", " " * 17, "\t", "\n", "\n\n", "\r\n", " \n ", "\u00a0", "\u3000"),
    *("1", "23", "456", "1234567", "3.14", " 42", "\u0663\u0664", "\u00bd", "\u00b2"),
    *(
        ".",
        "...",
        "!?",
        " (",
        ")",
        "//",
        "/\n",
        "$+",
        "<=",
        "`",
        "~|",
        "\u2014",
        "\u201c",
        "\u3002",
    ),
    *(
        "\u00e9t\u00e9",
        "e\u0301",
        "\u00c9cole",
        "Stra\u00dfe",
        "\u041c\u0438\u0440",
        "\u03a9\u03bc",
    ),
    *("\u4f60\u597d", "\u3053\u3093", "\u30ab", "\u0928\u092e\u0938\u094d", "\u0633\u0644\u0627"),
    *("\U0001f600", "\U0001f636\u200d\U0001f32b\ufe0f", "\u20ac", "<s>", "</s>", "<tool>", "<s"),
)


def awkward_texts(count, pieces=_PIECES):
    rng = random.Random(0)
    return ["", " ", *("".join(rng.choices(pieces, k=rng.randint(1, 12))) for _ in range(count))]


def write(path, settings):
    """A file with only a vocabulary. `settings` are those under `tokenizer.ggml`."""
    writer = gguf.GGUFWriter(path, "llama")
    for key, value in settings.items():
        kind = gguf.GGUFValueType.get_type(value)
        kind = gguf.GGUFValueType.UINT32 if key.endswith("_id") else kind
        writer.add_key_value(f"tokenizer.ggml.{key}", value, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


class LlamaCpp:
    """libllama's tokenizer, from the `build` folder of llama.cpp's source."""

    def __init__(self, tree, scratch):
        library, built = scratch / "llama_tokenize.so", f"{tree}/build/bin"
        flags = f"-I{tree}/include", f"-I{tree}/ggml/include", f"-L{built}", f"-Wl,-rpath,{built}"
        source = HERE / "llama_tokenize.c"
        subprocess.run(
            ["cc", "-shared", "-fPIC", source, *flags, "-lllama", "-o", library], check=True
        )
        self._library = ctypes.CDLL(library)
        self._library.open_vocabulary.restype = ctypes.c_void_p

    def encode(self, path, texts):
        vocabulary = ctypes.c_void_p(self._library.open_vocabulary(bytes(path)))
        assert vocabulary, f"llama.cpp cannot read {path}"
        ids, tokenize = (ctypes.c_int * 4096)(), self._library.tokenize
        encoded = (text.encode() for text in texts)
        return [ids[: tokenize(vocabulary, each, len(each), ids, len(ids))] for each in encoded]


def _trained(model, trainer, splitter, spell=str):
    """With no splitting into words, merges reach across every place where a pattern might cut."""
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = splitter
    tokenizer.train_from_iterator(map(spell, awkward_texts(300)), trainer)
    return json.loads(tokenizer.to_str())["model"]


def _with_marks(pieces, **settings):
    """Three control tokens and one of the user's, before the vocabulary proper."""
    marks = ["<unk>", "<s>", "</s>", "<tool>"]
    pieces = [each for each in pieces if each not in marks]
    kinds = [2, 3, 3, 4, *(6 if each.startswith("<0x") else 1 for each in pieces)]
    ids = {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    return {"tokens": marks + pieces, "token_type": kinds} | ids | settings


def _vocabularies():
    quiet = {"vocab_size": 1200, "show_progress": False}
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    bpe = _trained(models.BPE(), trainers.BpeTrainer(**quiet, initial_alphabet=alphabet), as_bytes)
    # The last tokens have no merge, so only a tokenizer that takes whole words finds them.
    tokens = [*bpe["vocab"], "WE", "'LL", "TPServer", "567"]
    merges = [" ".join(pair) for pair in bpe["merges"]]
    yield "gpt2", _with_marks(dict.fromkeys(tokens), model="gpt2", merges=merges)

    def marked(text):
        return text.replace(" ", SPACE).replace("\u4f60", "")  # That one is left to the bytes.

    lines = pre_tokenizers.Split(tokenizers.Regex("\n+"), "isolated")
    spm = _trained(models.BPE(), trainers.BpeTrainer(**quiet), lines, marked)
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), *spm["vocab"]]
    scored = _with_marks(pieces, model="llama")
    # As in Llama's, runs of spaces tie for the last place.
    scored["scores"] = [
        -1e9 if set(t) == {SPACE} else -float(i) for i, t in enumerate(scored["tokens"])
    ]
    yield "llama", scored
    yield "llama unprefixed", scored | {"add_space_prefix": False, "add_eos_token": True}
    merges = [" ".join(pair) for pair in spm["merges"]]
    yield "gemma4", _with_marks(pieces, model="gemma4", merges=merges)

    words = pre_tokenizers.BertPreTokenizer()
    plain = tokenizers.normalizers.BertNormalizer().normalize_str
    trainer = trainers.WordPieceTrainer(vocab_size=200, show_progress=False)
    wordpiece = _trained(
        models.WordPiece(), trainer, words, lambda t: plain(t.replace("\u4f60", ""))
    )
    pieces = [t[2:] if t.startswith("##") else SPACE + t for t in wordpiece["vocab"]]
    yield "bert", _with_marks(pieces, model="bert", seperator_token_id=2)

    trainer = trainers.UnigramTrainer(vocab_size=300, show_progress=False)
    unigram = dict(_trained(models.Unigram(), trainer, pre_tokenizers.Metaspace(), marked)["vocab"])
    t5 = _with_marks(unigram, model="t5", add_space_prefix=True, add_bos_token=True)
    t5["scores"] = [unigram.get(token, 0.0) for token in t5["tokens"]]
    yield "t5", t5
    yield "t5 fewer spaces", t5 | {"remove_extra_whitespaces": True}


def variants(vocabularies):
    """Each vocabulary's settings by name. Byte-level BPE comes with every `pre`."""
    named = {f"gpt2 {pre}": vocabularies["gpt2"] | {"pre": pre} for pre in SPLITTINGS}
    return named | vocabularies


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        peer, path = LlamaCpp(os.environ["LLAMA_CPP"], Path(scratch)), Path(scratch, "one.gguf")
        record = {"vocabularies": dict(_vocabularies()), "texts": awkward_texts(150)}
        record["ids"] = {
            name: peer.encode(write(path, settings), record["texts"])
            for name, settings in variants(record["vocabularies"]).items()
        }
    RECORD.write_bytes(lzma.compress(json.dumps(record).encode()))

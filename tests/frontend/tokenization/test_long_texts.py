"""Texts in pieces, against transformers on the whole text."""

import random
from itertools import chain

import pytest
import transformers

from octavo.frontend.tokenization import long_texts
from octavo.frontend.tokenization.tokenizer import Tokenizer
from tests import tiny


def sentencepiece_like():
    """Like Llama 2's, it puts a space before a text, and merges across words."""
    import tokenizers

    inner = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=300, special_tokens=["<unk>", "<s>"])
    inner.train_from_iterator([text[:2000] for text in TEXTS.values()] + ["a" * 99], trainer)
    inner.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner)


def random_text(parts, count):
    return "".join(random.Random(0).choices(parts, k=count))


TEXTS = {
    "words": random_text(
        ["the", " ", " ", "  ", "née", "'s", "\n", ".", "12", "<|im_end|>", "[SEP]"], 6000
    ),
    "unspaced": random_text("東京大学の😀\u0301", 9000),
    "letters": random_text("ACGT", 9000),
    "digits": random_text("0123456789", 9000),
    "runs": random_text(["a" * 901, "=" * 333, " " * 77, "b "], 40),
}


@pytest.fixture(scope="module", params=[tiny.SMOL, tiny.MINILM, None])
def tokenizer(request):
    load = transformers.AutoTokenizer.from_pretrained
    return Tokenizer(load(request.param) if request.param else sentencepiece_like())


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(long_texts, "PIECE", 4096)
    monkeypatch.setattr(long_texts, "_CONTEXT", 128)


@pytest.mark.parametrize("kind", TEXTS)
def test_the_pieces_have_the_tokens_of_the_whole(tokenizer, kind):
    text = TEXTS[kind]
    whole, plain = tokenizer.hf.encode(text), tokenizer.hf.encode(text, add_special_tokens=False)
    assert list(chain(*long_texts.pieces(tokenizer, text, True))) == whole
    assert long_texts.last_tokens(tokenizer, text, False, len(plain)) == plain
    assert long_texts.last_tokens(tokenizer, text, True, 50)[-50:] == whole[-50:]
    first = long_texts.first_tokens(tokenizer, text, True, 50)
    assert first[:50] == whole[:50]


def test_only_what_is_kept_is_tokenised(tokenizer, monkeypatch):
    read, encode = [], tokenizer.encode
    monkeypatch.setattr(tokenizer, "encode", lambda t, s: read.append(len(t)) or encode(t, s))
    for tokens_of in long_texts.first_tokens, long_texts.last_tokens:
        assert len(tokens_of(tokenizer, "one two " * 100_000, True, 50)) > 50
    assert sum(read) < 20_000


def test_a_run_whose_tokens_depend_on_its_start_is_refused():
    with pytest.raises(long_texts.Unbroken, match="repeats itself"):
        long_texts.last_tokens(Tokenizer(sentencepiece_like()), "a" * 9001, True, 5)

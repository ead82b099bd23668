"""Classifiers and cross-encoders against transformers and sentence-transformers."""

import random

import pytest
import tokenizers
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.cross_encoder import modules

from octavo import LLM, PoolingParams
from octavo.frontend.inputs.pairs import PairOptions
from tests import tiny, tiny_media

QUERY = "How many people live in Berlin?"
DOCUMENTS = ["Berlin has 3.5 million people.", "", "naïve café, 東京", "The tide comes in. " * 120]
SIZES = {
    "hidden_size": 48,
    "intermediate_size": 72,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "max_position_embeddings": 80,
}
LABELS = {"id2label": {0: "no", 1: "maybe", 2: "yes"}}
PAIR_TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}Does it match?"
)
AS_QWEN3_RERANKER = {
    "architectures": ["Qwen3ForSequenceClassification"],
    "classifier_from_token": ["n", "y"],
    "is_original_qwen3_reranker": True,
}


def scores(llm, queries, documents, **options):
    return [o.outputs.score for o in llm.score(queries, documents, use_tqdm=False, **options)]


def probs(llm, prompts, **params):
    outputs = llm.classify(prompts, use_tqdm=False, pooling_params=PoolingParams(**params))
    return torch.tensor([output.outputs.probs for output in outputs])


def save(folder, family, auto=transformers.AutoModelForSequenceClassification, **settings):
    tokenizer = tiny_media.byte_tokenizer()
    tokenizer.backend_tokenizer.post_processor = tokenizers.processors.RobertaProcessing(
        ("</s>", 2), ("<s>", 1)
    )
    tokenizer.save_pretrained(folder)
    sizes = tiny.LLAMA if family in ("llama", "qwen3") else SIZES
    settings |= {"vocab_size": len(tokenizer), "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(family, **sizes | settings)
    return tiny.save_model(folder, config, auto), tokenizer


@pytest.fixture(scope="module")
def reranker():
    with LLM(tiny.RERANKER) as llm:
        yield llm


@pytest.mark.extended
def test_a_published_cross_encoder_scores_as_in_sentence_transformers(reranker):
    expected = CrossEncoder(tiny.RERANKER).predict([(QUERY, each) for each in DOCUMENTS])
    ours = scores(reranker, QUERY, DOCUMENTS, truncate_prompt_tokens=-1)
    assert ours == pytest.approx(expected.tolist(), abs=1e-3)
    assert scores(reranker, [QUERY] * 2, DOCUMENTS[:2]) == ours[:2]
    with pytest.raises(ValueError, match=r"prompts\[3\].*truncate_prompt_tokens"):
        scores(reranker, QUERY, DOCUMENTS)


@pytest.mark.parametrize("side", ["left", "right"])
def test_pairs_are_cut_as_the_tokenizer_cuts_them(reranker, side):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny.RERANKER, truncation_side=side)
    rng = random.Random(0)
    for _ in range(200):
        texts = [" ".join(rng.choices("abcdef", k=rng.randint(1, 9))) for _ in range(2)]
        keep = rng.randint(12, 22)
        params = PoolingParams(truncate_prompt_tokens=keep, truncation_side=side)
        (ours,) = reranker.scoring(*texts, params, PairOptions()).prompts()
        theirs = tokenizer(*texts, truncation=True, max_length=keep)
        assert ours["prompt_token_ids"] == theirs.input_ids
        assert ours["token_type_ids"] == theirs.token_type_ids


def test_each_text_may_have_its_own_limit(reranker):
    cut = scores(reranker, "a b c", "d e f", max_tokens_per_query=1, max_tokens_per_doc=2)
    assert cut == scores(reranker, "a", "d e")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda llm: llm.score(["a", "b"], ["c"]), "2 queries came with 1 documents"),
        (lambda llm: llm.score("a", []), "documents is an empty list"),
        (lambda llm: llm.score("a", [1]), "documents=.* is not valid"),
        (lambda llm: llm.score("a", "b", instruction="c"), "no template.*leave instruction out"),
        (lambda llm: llm.score("a", "b", chat_template="{{ 1 }}"), 'roles "query" and'),
        (lambda llm: llm.score("a", "b", truncate_prompt_tokens=3), "leave no room"),
        (lambda llm: probs(llm, "a", dimensions=1), "dimensions is for models that embed"),
        (lambda llm: probs(llm, "a", task="embed"), "task is 'classify'"),
        (lambda llm: llm.embed("a"), "does not embed"),
        (lambda llm: llm.generate("a"), "does not generate"),
        (lambda llm: LLM(tiny.RERANKER, runner="generate"), "classifies and cannot generate"),
    ],
)
def test_refusals(reranker, call, message):
    with pytest.raises(ValueError, match=message):
        call(reranker)


@pytest.mark.parametrize(
    ("family", "settings", "activation"),
    [
        ("bert", {}, lambda logits: logits.softmax(-1)),
        ("roberta", {"problem_type": "multi_label_classification"}, torch.sigmoid),
        ("qwen3", {"problem_type": "regression"}, lambda logits: logits),
        ("gpt2", {}, lambda logits: logits.softmax(-1)),
    ],
)
def test_a_classifier_gives_the_logits_of_transformers(
    make_llm, tmp_path, family, settings, activation
):
    model, _ = save(tmp_path, family, **LABELS, **settings)
    rng = random.Random(0)
    prompts = [tiny.random_prompt(rng, length) for length in (1, 7, 40)]
    if family == "qwen3":
        prompts[1]["prompt_token_ids"] += [0, 0]  # A decoder is not read at its padding.
    with torch.no_grad():
        logits = torch.cat([model(torch.tensor([p["prompt_token_ids"]])).logits for p in prompts])
    llm = make_llm(tmp_path, dtype="float32", skip_tokenizer_init=False)
    assert torch.allclose(probs(llm, prompts, use_activation=False), logits, atol=1e-3)
    assert torch.allclose(probs(llm, prompts), activation(logits), atol=1e-3)
    assert llm.classifier.classes.labels == ("no", "maybe", "yes")
    with pytest.raises(ValueError, match="one label, and this has 3"):
        llm.score("a", "b")


@pytest.mark.parametrize("family", ["xlm-roberta", "llama", "qwen3"])
def test_a_cross_encoder_that_sentence_transformers_saved(make_llm, tmp_path, family):
    """The last has no head of its own, and answers a question through its template."""
    if family == "qwen3":
        _, tokenizer = save(tmp_path, family, transformers.AutoModelForCausalLM)
        tokenizer.chat_template = PAIR_TEMPLATE
        tokenizer.save_pretrained(tmp_path)
        text = modules.Transformer(str(tmp_path), transformer_task="text-generation")
        prompts = {"prompts": {"q": "Judge"}, "default_prompt_name": "q"}
        library = CrossEncoder(modules=[text, modules.LogitScore(70, 90)], **prompts)
    else:
        save(tmp_path, family, num_labels=1)
        library = CrossEncoder(str(tmp_path), activation_fn=torch.nn.Tanh())
    library.max_seq_length = 76
    library.save(str(tmp_path / "saved"), create_model_card=False)
    expected = library.predict([("Who?", each) for each in DOCUMENTS], batch_size=1)
    llm = make_llm(tmp_path / "saved", dtype="float32", skip_tokenizer_init=False)
    ours = scores(llm, "Who?", DOCUMENTS, truncate_prompt_tokens=-1)
    assert ours == pytest.approx(expected.tolist(), abs=1e-3)
    assert len(set(ours)) == len(ours)


@pytest.mark.parametrize(
    "options",
    [
        {},
        *(
            pytest.param({f"{kind}_parallel_size": 2}, marks=pytest.mark.extended)
            for kind in ("tensor", "pipeline")
        ),
    ],
    ids=str,
)
def test_qwen3_reranker_weighs_yes_against_no(make_llm, threaded_ranks, tmp_path, options):
    model, tokenizer = save(
        tmp_path, "qwen3", transformers.AutoModelForCausalLM, tie_word_embeddings=True
    )
    opening = (
        "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query "
        'and the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
        "<|im_start|>user\n<Instruct>: Find it\n<Query>: Who?\n"
    )
    ending = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
    tokens = tokenizer.encode(f"{opening}<Document>: Me.{ending}", add_special_tokens=False)
    answers = tokenizer.convert_tokens_to_ids(["n", "y"])
    expected = tiny.reference_logprobs(model, tokens)[-1, answers].softmax(0)[1].item()

    options = options | {"dtype": "float32", "skip_tokenizer_init": False}
    llm = make_llm(tmp_path, hf_overrides=AS_QWEN3_RERANKER, **options)
    ours = scores(llm, "Who?", "Me.", instruction="Find it")
    assert ours == pytest.approx([expected], abs=1e-3)
    assert scores(llm, opening, f"<Document>: Me.{ending}") == ours
    keep = {"truncate_prompt_tokens": len(tokens), "instruction": "Find it"}
    assert scores(llm, "Who?", "Me. And more, which is cut.", **keep) == ours

    llm.save_sharded_state(tmp_path / "sharded")
    again = make_llm(tmp_path / "sharded", load_format="sharded_state", **options)
    assert scores(again, "Who?", "Me.", instruction="Find it") == ours


@pytest.mark.extended
def test_a_model_that_embeds_scores_by_cosine():
    library = SentenceTransformer(tiny.MINILM)
    expected = library.similarity(library.encode([QUERY]), library.encode(DOCUMENTS))[0]
    with LLM(tiny.MINILM) as llm:
        ours = scores(llm, QUERY, DOCUMENTS, truncate_prompt_tokens=-1)
        assert ours == pytest.approx(expected.tolist(), abs=1e-3)
        assert scores(llm, [QUERY, "a"], [DOCUMENTS[0], "a"]) == pytest.approx([ours[0], 1])
        with pytest.raises(ValueError, match="has no labels"):
            llm.classify("a")

"""`token_type_ids`, against transformers' BERT."""

import random

import pytest
import torch

from octavo import LLM, PoolingParams
from tests import tiny
from tests.models.test_embeddings import embed, save_headless
from tests.models.test_families import UNGROUPED

TOKENS = tiny.random_prompt(random.Random(0), 12)["prompt_token_ids"]
PAIR = {"prompt_token_ids": TOKENS, "token_type_ids": [0] * 5 + [1] * 7}


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("bert")
    model = save_headless(folder, "bert", UNGROUPED)
    with LLM(folder, dtype="float32", skip_tokenizer_init=True) as llm:
        yield llm, model


@pytest.mark.parametrize("keep", [None, 8])
def test_a_pair_beside_a_plain_prompt_matches_transformers(bert, keep):
    llm, model = bert
    prompts = [PAIR | {"token_type_ids": None}, PAIR]
    params = PoolingParams(normalize=False, truncate_prompt_tokens=keep)
    tokens = torch.tensor([TOKENS] * 2)[:, :keep]
    types = torch.tensor([[0] * len(TOKENS), PAIR["token_type_ids"]])[:, :keep]
    with torch.no_grad():
        expected = model(tokens, token_type_ids=types).last_hidden_state[:, 0].numpy()
    assert abs(expected[0] - expected[1]).max() > 0.02
    assert abs(embed(llm, prompts, pooling_params=params) - expected).max() < 2e-3


@pytest.mark.parametrize(
    ("types", "message"),
    [
        ([], "0 types for 12 tokens"),
        ([0] * 4, "4 types for 12 tokens"),
        ([0] * 13, "13 types for 12 tokens"),
        ([0] * 11 + [2], "type 2; this model's types run from 0 to 1"),
        ([-1] + [0] * 11, "type -1"),
        ([0.5] * 12, "token_type_ids=.* is not valid"),
    ],
)
def test_wrong_types_are_refused_even_where_truncation_would_drop_them(bert, types, message):
    with pytest.raises(ValueError, match=message):
        embed(bert[0], PAIR | {"token_type_ids": types}, truncate_prompt_tokens=4)


def test_a_text_takes_no_types(bert):
    with pytest.raises(ValueError, match="needs prompt_token_ids"):
        embed(bert[0], {"prompt": "Owls hunt.", "token_type_ids": [0, 1]})


def test_a_model_without_token_types_refuses_them(make_llm):
    with pytest.raises(ValueError, match="has no token types"):
        make_llm().generate(PAIR)
    with pytest.raises(ValueError, match="has no token types"):
        make_llm(runner="pooling").embed(PAIR)

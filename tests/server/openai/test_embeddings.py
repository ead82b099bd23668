import numpy as np
import openai
import pytest

from octavo import LLM
from tests import tiny
from tests.server.running import Server

TEXTS = ["Owls hunt at night.", "東京", "The tide comes in. " * 20]


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("embedder") / "log", tiny.MINILM) as running:
        yield running.client


def vectors(client, input, **options):
    reply = client.embeddings.create(model=tiny.MINILM, input=input, **options)
    assert [each.index for each in reply.data] == list(range(len(reply.data)))
    return [each.embedding for each in reply.data], reply.usage


def test_both_encodings_equal_the_offline_answer(embedder):
    with LLM(tiny.MINILM) as llm:
        offline = llm.embed(TEXTS, use_tqdm=False)
    expected, tokens = [o.outputs.embedding for o in offline], [o.prompt_token_ids for o in offline]
    decoded, usage = vectors(embedder, TEXTS)  # The client asks for base64.
    assert decoded == expected
    assert usage.prompt_tokens == usage.total_tokens == sum(map(len, tokens))
    assert vectors(embedder, tokens, encoding_format="float")[0] == expected
    (cut,), _ = vectors(embedder, TEXTS[0], dimensions=10)
    assert np.allclose(cut, expected[0][:10] / np.linalg.norm(expected[0][:10]))


@pytest.mark.parametrize(
    ("fields", "blamed"),
    [
        ({"input": []}, "input"),
        ({"input": [[]]}, "input"),
        ({"input": [[10**6]]}, "input"),
        ({"input": ["fine", "long " * 300]}, "input"),
        ({"input": "a", "dimensions": 0}, "dimensions"),
        ({"input": "a", "dimensions": 385}, "dimensions"),
        ({"input": "a", "encoding_format": "hex"}, "encoding_format"),
    ],
)
def test_bad_requests(embedder, fields, blamed):
    with pytest.raises(openai.BadRequestError) as raised:
        vectors(embedder, **fields)
    assert raised.value.param == blamed


def test_a_model_either_embeds_or_generates(embedder, client):
    with pytest.raises(openai.BadRequestError, match="does not generate"):
        embedder.completions.create(model=tiny.MINILM, prompt="a")
    with pytest.raises(openai.BadRequestError, match="this model generates"):
        client.embeddings.create(model="tiny", input="a")

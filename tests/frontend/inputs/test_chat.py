"""Messages, as clients spell them."""

import pytest

from tests.tiny_media import asking


@pytest.fixture
def render(make_llm, tiny_llava):
    return make_llm(tiny_llava, skip_tokenizer_init=False).requests.chat.prompt


def test_content_that_is_no_text_is_not_taken_for_an_empty_one(render):
    for content in 0, False, {}:
        with pytest.raises(ValueError, match="content must be a string"):
            render([{"role": "user", "content": content}])


def test_a_refusal_is_what_the_assistant_said(render):
    expected = render([{"role": "assistant", "content": "No."}])
    part = {"type": "refusal", "refusal": "No."}
    assert render([{"role": "assistant", "content": [part]}]) == expected
    assert render([{"role": "assistant", "content": None, "refusal": "No."}]) == expected


def test_an_image_as_transformers_spells_it(render):
    content = [{"type": "image", "url": "data:,"}, {"type": "text", "text": "What?"}]
    assert render([{"role": "user", "content": content}]) == render(asking("What?", "data:,"))

"""Tokenising a prompt that is not to be run, and so need not fit the context."""

from collections.abc import Iterable

from octavo.core.prompts import TextPrompt
from octavo.frontend.inputs.prompt_fields import has_media
from octavo.frontend.tokenization.long_texts import pieces
from octavo.server.context import RequestContext


async def token_runs(context: RequestContext, prompt: TextPrompt) -> Iterable[list[int]]:
    """A prompt's tokens, in runs. A text is tokenised as they are read: do that on a thread."""
    service, requests = context.service, context.service.llm.requests
    if not has_media(prompt):
        return pieces(requests.tokenizer, prompt["prompt"], prompt["add_special_tokens"])
    (fetched,) = context.salted([await requests.processor.download(prompt)])
    return [(await service.media_pool.run(requests.processor.process, fetched)).tokens]


async def count_tokens(context: RequestContext, prompt: TextPrompt) -> int:
    return sum(await context.pool.collect(map(len, await token_runs(context, prompt))))

"""A transcript as a stream. Each event has the fields of both OpenAI's and vLLM's."""

import time
from collections.abc import AsyncGenerator
from contextlib import aclosing

from octavo.frontend.inputs.requests import PreparedRequest
from octavo.frontend.outputs.transcripts import LiveText
from octavo.server.bodies import Json
from octavo.server.context import RequestContext
from octavo.server.openai.envelope import DONE, event


async def transcript_events(
    context: RequestContext,
    batch: list[PreparedRequest],
    live: LiveText,
    head: Json,
    *,
    usage_apart: bool,
    usage_always: bool,
) -> AsyncGenerator[bytes, None]:
    """Run a request for each window. With `usage_apart`, the last event has no choice."""
    prompt = sum(len(each.request.prompt) for each in batch)
    generated, reason = [0] * len(batch), "stop"
    head = head | {"created": int(time.time())}

    def usage() -> Json:
        tokens = sum(generated)
        openai = {"type": "tokens", "input_tokens": prompt, "output_tokens": tokens}
        vllm = {"prompt_tokens": prompt, "completion_tokens": tokens}
        return {"usage": openai | vllm | {"total_tokens": prompt + tokens}}

    def choices(text: str, finish_reason: str | None) -> Json:
        return {"choices": [{"delta": {"content": text}, "finish_reason": finish_reason}]}

    def delta(text: str, finish_reason: str | None = None) -> bytes:
        fields = {"type": "transcript.text.delta", "delta": text} | choices(text, finish_reason)
        return event(head | fields | (usage() if usage_always else {}))

    async with aclosing(context.service.llm.streams.run(batch, context.arrival)) as outputs:
        async for each in outputs:
            (sample,) = each.output.outputs
            generated[each.position] = len(sample.token_ids)
            reason = "length" if sample.finish_reason == "length" else reason
            if text := live.add(each.position, sample):
                yield delta(text)
    if usage_apart:
        yield delta("", reason)
    last = {"choices": []} if usage_apart else choices("", reason)
    yield event(head | {"type": "transcript.text.done", "text": live.text} | last | usage()) + DONE

"""/v1/audio/transcriptions."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from octavo.core.outputs import RequestOutput
from octavo.core.validation import InvalidValue
from octavo.frontend.inputs.processors.text import InputProcessor
from octavo.server.bodies import Body, Json
from octavo.server.context import RequestContext
from octavo.server.endpoint import Endpoint

if TYPE_CHECKING:
    from octavo.frontend.inputs.transcription import Job, Transcription


class TranscriptionBody(Body, kw_only=True):
    """A recording to transcribe."""

    file: bytes
    language: str | None = None
    prompt: str = ""
    response_format: Literal["json", "text"] = "json"
    temperature: float = 0.0
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    repetition_penalty: float | None = None

    unsupported: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        "chunking_strategy": ("auto",),
        "hotwords": (),
        "include": (),
        "known_speaker_names": (),
        "max_completion_tokens": (),
        "n": ("1",),
        "stream": ("false", "False"),
        "timestamp_granularities": (),
        "to_language": (),
        "use_beam_search": ("false", "False"),
    }

    @classmethod
    def read(cls, fields: Json) -> "TranscriptionBody":
        if not isinstance(fields.get("file"), bytes):
            raise InvalidValue("file must be an upload, as in `curl -F file=@speech.wav`", "file")
        if fields.get("response_format", "json") not in ("json", "text"):
            raise InvalidValue("response_format must be json or text", "response_format")
        return super().read(fields)

    def sampling(self) -> Json:
        """The keywords of `SamplingParams`: `temperature` and the fields after it."""
        first = self.__struct_fields__.index("temperature")
        return {name: getattr(self, name) for name in self.__struct_fields__[first:]}


async def transcribe(context: RequestContext, body: TranscriptionBody) -> Json | str:
    try:
        work = await context.service.media_pool.run(
            _open, context.service.llm.requests.processor, body
        )
        context.reserve(max(len(work.windows), 1))
        detected = await _run(context, work.detection())
        defaults = context.service.llm.requests.defaults
        jobs = await context.offload(lambda: work.jobs(detected, defaults, **body.sampling()))
        context.reserve(max(sum(params.candidates for _, params in jobs), 1))
        outputs = await _run(context, jobs)
    except InvalidValue as error:
        error.field = "file" if error.field == "prompt" else error.field
        raise
    text = await context.offload(work.text, outputs)
    if body.response_format == "text":
        return text + "\n"
    return {"text": text, "usage": {"type": "duration", "seconds": math.ceil(work.seconds)}}


def _open(processor: InputProcessor, body: TranscriptionBody) -> "Transcription":
    if processor.modality != "audio":
        raise InvalidValue("this model takes no audio; serve one of Whisper's", "model")
    from octavo.frontend.inputs.processors.speech import SpeechProcessor
    from octavo.frontend.inputs.transcription import Transcription

    assert isinstance(processor, SpeechProcessor)
    return Transcription(processor, body.file, body.language, body.prompt)


async def _run(context: RequestContext, jobs: "list[Job]") -> list[RequestOutput]:
    llm = context.service.llm
    prompts = context.salted(prompt for prompt, _ in jobs)
    batch = [
        await context.service.media_pool.run(llm.prepare, prompt, params)
        for prompt, (_, params) in zip(prompts, jobs, strict=True)
    ]
    return await llm.streams.finish(batch, context.arrival)


ENDPOINT = Endpoint("/v1/audio/transcriptions", TranscriptionBody, transcribe, form=True)

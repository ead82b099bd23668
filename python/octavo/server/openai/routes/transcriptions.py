"""/v1/audio/transcriptions."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from octavo.core.outputs import RequestOutput
from octavo.core.validation import InvalidValue
from octavo.frontend.inputs.processors.text import Reader
from octavo.server.bodies import Body, Json
from octavo.server.service import Call, Endpoint

if TYPE_CHECKING:
    from octavo.frontend.inputs.transcription import Job, Transcription


class TranscriptionBody(Body, kw_only=True):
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
        first = self.__struct_fields__.index("temperature")
        return {name: getattr(self, name) for name in self.__struct_fields__[first:]}


async def transcribe(call: Call, body: TranscriptionBody) -> Json | str:
    try:
        work = await call.service.media_lane.run(_open, call.service.llm.requests.reader, body)
        call.reserve(max(len(work.windows), 1))
        detected = await _run(call, work.detection())
        defaults = call.service.llm.requests.defaults
        jobs = await call.offload(lambda: work.jobs(detected, defaults, **body.sampling()))
        call.reserve(max(sum(params.candidates for _, params in jobs), 1))
        outputs = await _run(call, jobs)
    except InvalidValue as error:
        error.field = "file" if error.field == "prompt" else error.field
        raise
    text = await call.offload(work.text, outputs)
    if body.response_format == "text":
        return text + "\n"
    return {"text": text, "usage": {"type": "duration", "seconds": math.ceil(work.seconds)}}


def _open(reader: Reader, body: TranscriptionBody) -> "Transcription":
    if reader.modality != "audio":
        raise InvalidValue("this model takes no audio; serve one of Whisper's", "model")
    from octavo.frontend.inputs.processors.speech import SpeechReader
    from octavo.frontend.inputs.transcription import Transcription

    assert isinstance(reader, SpeechReader)
    return Transcription(reader, body.file, body.language, body.prompt)


async def _run(call: Call, jobs: "list[Job]") -> list[RequestOutput]:
    llm = call.service.llm
    prompts = call.salted(prompt for prompt, _ in jobs)
    batch = [
        await call.service.media_lane.run(llm.prepare, prompt, params)
        for prompt, (_, params) in zip(prompts, jobs, strict=True)
    ]
    return await llm.streams.finish(batch, call.arrival)


ENDPOINT = Endpoint("/v1/audio/transcriptions", TranscriptionBody, transcribe, form=True)

"""/v1/audio/transcriptions and /v1/audio/translations."""

import math
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from octavo.core.outputs import RequestOutput
from octavo.core.sampling_params import RequestOutputKind
from octavo.core.validation import InvalidValue, Positive, Unsupported
from octavo.frontend.inputs.processors.text import InputProcessor
from octavo.frontend.inputs.requests import PreparedRequest
from octavo.frontend.outputs.transcripts import LiveText
from octavo.server.bodies import B, Body, Json
from octavo.server.context import RequestContext
from octavo.server.endpoint import Answer, Endpoint, EventStream
from octavo.server.openai.envelope import error_events
from octavo.server.openai.subtitles import srt, vtt
from octavo.server.openai.transcript_events import transcript_events

if TYPE_CHECKING:
    from octavo.frontend.transcription import Job, Transcription

_Granularity = Literal["segment", "word"]
_FALSE = "false", "False", "0"  # A form's values are text.


class TranscriptionBody(Body, kw_only=True):
    """A recording to transcribe."""

    file: bytes
    language: str | None = None
    prompt: str = ""
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt"] = "json"
    timestamp_granularities: tuple[_Granularity, ...] | _Granularity = ()
    stream: bool = False
    stream_include_usage: bool = False
    stream_continuous_usage_stats: bool = False
    max_completion_tokens: Positive | None = None
    n: Positive = 1
    temperature: float = 0.0
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    repetition_penalty: float | None = None
    use_beam_search: bool | None = None
    length_penalty: float | None = None
    ignore_eos: bool | None = None

    kind: ClassVar[str] = "transcription"
    unsupported: ClassVar[Unsupported] = {
        "chunking_strategy": ("auto",),
        "hotwords": (),
        "include": (),
        "include_stop_str_in_output": _FALSE,
        "known_speaker_names": (),
        "known_speaker_references": (),
        "to_language": (),
        "transcript_mode": (),
        "vllm_xargs": ("{}",),
        "watermarking": _FALSE,
    }

    @classmethod
    def read(cls: type[B], fields: Json) -> B:
        if not isinstance(fields.get("file"), bytes):
            raise InvalidValue("file must be an upload, as in `curl -F file=@speech.wav`", "file")
        return super().read(fields)

    @property
    def is_timed(self) -> bool:
        return self.response_format not in ("json", "text")

    def check(self) -> None:
        """Refuse what one field asks for and the others rule out."""
        name = "timestamp_granularities"
        if "word" in self.timestamp_granularities:
            raise InvalidValue(f"{name} cannot be word, which is not supported; use segment", name)
        if self.timestamp_granularities and not self.is_timed:
            raise InvalidValue(f"{name} needs the response_format verbose_json", name)
        if self.stream and self.is_timed:
            raise InvalidValue(f"{self.response_format} cannot be streamed; use json", "stream")
        if self.n > 1 and not self.use_beam_search:
            raise InvalidValue("n is the number of beams; set use_beam_search too", "n")

    def sampling(self) -> Json:
        """The keywords of `SamplingParams`. Those from `temperature` on have the same names."""
        names = self.__struct_fields__[self.__struct_fields__.index("temperature") :]
        keywords = {name: getattr(self, name) for name in names} | {
            "best_of": self.n if self.n > 1 else None,
            "max_tokens": self.max_completion_tokens,
            "output_kind": RequestOutputKind.CUMULATIVE if self.stream else None,
        }
        return {name: value for name, value in keywords.items() if value is not None}


class TranslationBody(TranscriptionBody, kw_only=True):
    """A recording to write down in English."""

    kind: ClassVar[str] = "translation"
    unsupported: ClassVar[Unsupported] = {
        **TranscriptionBody.unsupported,
        "to_language": ("en", "english", "English"),
    }


async def transcribe(context: RequestContext, body: TranscriptionBody) -> Answer:
    service = context.service
    body.check()
    if body.n > (limit := service.options.max_n):
        raise InvalidValue(f"n={body.n} is over the limit of {limit} (max_n); ask for fewer", "n")
    try:
        work = await service.media_pool.run(_open, service.llm.requests.processor, body)
        context.reserve(max(len(work.windows), 1))
        detected = await _run(context, work.detection())
        defaults = service.llm.requests.defaults
        await context.offload(lambda: work.begin(detected, defaults, **body.sampling()))
        if body.stream:
            return await _stream(context, body, work)
        while work.windows:
            jobs = work.jobs()
            silences = work.silence_jobs() if body.response_format == "verbose_json" else []
            outputs = await _run(context, jobs + silences)
            await service.media_pool.run(work.take, outputs[: len(jobs)], outputs[len(jobs) :])
    except InvalidValue as error:
        own = {"prompt": "file", "max_tokens": "max_completion_tokens", "best_of": "n"}
        error.field = own.get(error.field or "", error.field)
        raise
    return await context.offload(_formatted, body, work)


def _open(processor: InputProcessor, body: TranscriptionBody) -> "Transcription":
    if processor.modality != "audio":
        raise InvalidValue("this model takes no audio; serve one of Whisper's", "model")
    from octavo.frontend.inputs.processors.speech import SpeechProcessor
    from octavo.frontend.transcription import Transcription

    assert isinstance(processor, SpeechProcessor)
    translate = isinstance(body, TranslationBody)
    return Transcription(
        processor, body.file, body.language, body.prompt, translate=translate, timed=body.is_timed
    )


def _formatted(body: TranscriptionBody, work: "Transcription") -> Json | str:
    transcript, form = work.transcript, body.response_format
    if form in ("srt", "vtt"):
        return (srt if form == "srt" else vtt)(transcript.segments())
    if form == "text":
        return transcript.text() + "\n"
    answer: Json = {"text": transcript.text()}
    if form == "verbose_json":
        answer |= {"language": work.language, "duration": work.seconds}
        answer["segments"] = transcript.segments()
    return answer | {"usage": {"type": "duration", "seconds": math.ceil(work.seconds)}}


async def _stream(
    context: RequestContext, body: TranscriptionBody, work: "Transcription"
) -> EventStream:
    head = {
        "id": f"{body.kind}-{context.id}",
        "object": f"{body.kind}.chunk",
        "model": body.model or context.service.names[0],
    }
    events = transcript_events(
        context,
        await _prepare(context, work.jobs()),
        LiveText(work.transcript),
        head,
        usage_apart=body.stream_include_usage or context.service.options.enable_force_include_usage,
        usage_always=body.stream_continuous_usage_stats,
    )
    return EventStream(events, error_events)


async def _run(context: RequestContext, jobs: "list[Job]") -> list[RequestOutput]:
    return await context.service.llm.streams.finish(await _prepare(context, jobs), context.arrival)


async def _prepare(context: RequestContext, jobs: "list[Job]") -> list[PreparedRequest]:
    context.reserve(max(sum(params.candidates for _, params in jobs), 1))
    service, prompts = context.service, context.salted(prompt for prompt, _ in jobs)
    return [
        await service.media_pool.run(service.llm.prepare, prompt, params, None, context.priority)
        for prompt, (_, params) in zip(prompts, jobs, strict=True)
    ]


ENDPOINTS: list[Endpoint[Any]] = [
    Endpoint("/v1/audio/transcriptions", TranscriptionBody, transcribe, form=True),
    Endpoint("/v1/audio/translations", TranslationBody, transcribe, form=True),
]

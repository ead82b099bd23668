"""A load generator: streamed requests to any server, at set times, with the time of each chunk."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import aiohttp
import msgspec

Backend = Literal["openai", "openai-chat", "tgi"]
Json = dict[str, Any]

_PATHS = {
    "openai": "/v1/completions",
    "openai-chat": "/v1/chat/completions",
    "tgi": "/generate_stream",
}


class BenchRequest(msgspec.Struct):
    """One request to send, which is also one line of a dataset."""

    prompt: str | list[int]
    output_tokens: int | None = None


@dataclass
class RequestTrace:
    """The timing and outcome of one request. Times are seconds since the run began."""

    sent: float
    chunks: list[float] = field(default_factory=list)
    """When each chunk with output arrived."""
    ended: float = 0.0
    input_tokens: int | None = None
    output_tokens: int | None = None
    """By the server's count, or else the number of chunks."""
    error: str | None = None


@dataclass(frozen=True, kw_only=True)
class LoadGenerator:
    """Sends streamed requests to one server, and records when each chunk arrives."""

    base_url: str
    backend: Backend = "openai"
    endpoint: str | None = None
    model: str | None = None
    api_key: str | None = None
    ignore_eos: bool = True
    extra_body: Json = field(default_factory=dict)
    timeout: float | None = None

    async def run(
        self, requests: Sequence[BenchRequest], starts: Sequence[float], limit: int
    ) -> list[RequestTrace]:
        """Send each request at its start time, or as soon after as fewer than `limit` are open."""
        semaphore = asyncio.Semaphore(limit)

        async def send(request: BenchRequest, start: float) -> RequestTrace:
            await asyncio.sleep(start)
            async with semaphore:
                return await self._trace(session, self._body(request, model), began)

        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(sock_connect=30, sock_read=self.timeout),
            headers={"Authorization": f"Bearer {self.api_key}"} if self.api_key else None,
        ) as session:
            model = self.model or await self._first_model(session)
            began = time.perf_counter()
            return await asyncio.gather(*map(send, requests, starts))

    def _url(self, path: str) -> str:
        return self.base_url.rstrip("/").removesuffix("/v1") + path

    async def _first_model(self, session: aiohttp.ClientSession) -> str | None:
        if self.backend == "tgi":
            return None
        url = self._url("/v1/models")
        try:
            async with session.get(url, raise_for_status=True) as response:
                return (await response.json())["data"][0]["id"]
        except (aiohttp.ClientError, asyncio.TimeoutError, LookupError) as error:
            raise ValueError(
                f"cannot get the model's name from {url} ({error}); "
                f"check --base-url and --api-key, or give --model"
            ) from None

    def _body(self, request: BenchRequest, model: str | None) -> Json:
        if self.backend == "tgi":
            parameters = {"max_new_tokens": request.output_tokens, "details": True}
            return {"inputs": request.prompt, "parameters": parameters | self.extra_body}
        body: Json = {
            "model": model,
            "max_tokens": request.output_tokens,
            "temperature": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        if self.backend == "openai":
            body["prompt"] = request.prompt
        else:
            body["messages"] = [{"role": "user", "content": request.prompt}]
        return body | ({"ignore_eos": True} if self.ignore_eos else {}) | self.extra_body

    async def _trace(
        self, session: aiohttp.ClientSession, body: Json, began: float
    ) -> RequestTrace:
        trace = RequestTrace(time.perf_counter() - began)
        url = self._url(self.endpoint or _PATHS[self.backend])
        read = _read_tgi if self.backend == "tgi" else _read_openai
        finished = False
        try:
            async with session.post(url, json=body) as response:
                if response.status != 200:
                    raise ValueError(f"HTTP {response.status}: {await response.text():.300}")
                async for event in _events(response):
                    if event.get("error"):
                        raise ValueError(f"error event: {event['error']}")
                    finished |= read(event, trace, time.perf_counter() - began)
            if not finished:
                raise ValueError("the stream ended before the answer did")
        except (aiohttp.ClientError, asyncio.TimeoutError, ValueError) as error:
            trace.error = str(error) or type(error).__name__
        trace.ended = time.perf_counter() - began
        if trace.output_tokens is None:
            trace.output_tokens = len(trace.chunks)
        return trace


async def _events(response: aiohttp.ClientResponse) -> AsyncIterator[Json]:
    rest = b""
    async for received in response.content.iter_any():
        *lines, rest = (rest + received).split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and (data := line[5:].strip()) != b"[DONE]":
                yield msgspec.json.decode(data, type=Json)


def _read_openai(event: Json, trace: RequestTrace, now: float) -> bool:
    """Record an event in the trace. Returns whether it ends the answer."""
    if usage := event.get("usage"):
        trace.input_tokens = usage.get("prompt_tokens")
        trace.output_tokens = usage.get("completion_tokens")
    choice = (event.get("choices") or [{}])[0]
    # A chunk that only names the role, or only ends the answer, is no token.
    said = (value for name, value in choice.get("delta", {}).items() if name != "role")
    if choice.get("text") or any(said):
        trace.chunks.append(now)
    return choice.get("finish_reason") is not None


def _read_tgi(event: Json, trace: RequestTrace, now: float) -> bool:
    if "token" in event:
        trace.chunks.append(now)
    if details := event.get("details"):
        trace.input_tokens = details.get("input_length")
        trace.output_tokens = details.get("generated_tokens")
    return event.get("generated_text") is not None

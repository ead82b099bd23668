"""OpenAI's batch files: a request on each line in, a result on each line out."""

import asyncio
import codecs
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import BinaryIO

import msgspec
from tqdm.auto import tqdm

from octavo.core.validation import InvalidValue, checked
from octavo.server.bodies import Json
from octavo.server.errors import ApiError
from octavo.server.routes import ENDPOINTS
from octavo.server.service import Call, Service

_ENDPOINTS = {endpoint.path: endpoint for endpoint in ENDPOINTS}


@dataclass
class Tally:
    succeeded: int = 0
    failed: int = 0
    kept: int = 0
    """From an earlier run."""


class BatchRun:
    """Results are written as they finish, in that order, so an interruption loses none."""

    def __init__(self, service: Service, results: BinaryIO, done: set[str]) -> None:
        self._service = service
        self._results = results
        self._done = done
        self._seen: set[str] = set()
        self._parsing = asyncio.Lock()
        self._tally = Tally()

    async def run(self, lines: Iterable[bytes]) -> Tally:
        numbered = enumerate(lines, 1)
        # Enough to keep the engine full. The rest of the file stays on disk.
        workers = range(2 * self._service.llm.requests.limits.max_sequences)
        with tqdm(desc="Finished lines", unit=" lines", disable=None) as self._progress:
            await asyncio.gather(*(self._work(numbered) for _ in workers))
        return self._tally

    async def _work(self, numbered: Iterator[tuple[int, bytes]]) -> None:
        for number, line in numbered:
            if not line.removeprefix(codecs.BOM_UTF8).strip():
                continue
            with Call(self._service) as call:
                result = await self._result(call, number, line)
            if result is None:
                self._tally.kept += 1
                continue
            self._results.write(msgspec.json.encode(result) + b"\n")
            self._results.flush()
            self._tally.failed += result["error"] is not None
            self._tally.succeeded += result["error"] is None
            self._progress.update()

    async def _result(self, call: Call, number: int, line: bytes) -> Json | None:
        custom_id, status, error = None, 200, None
        try:
            async with self._parsing:  # In order, so that of two equal ids the later one fails.
                request = await call.parse(line)
            custom_id = checked("custom_id", request.get("custom_id"), str)
            if custom_id in self._seen:
                raise InvalidValue("an earlier line has this custom_id; change one", "custom_id")
            self._seen.add(custom_id)
            if custom_id in self._done:
                return None
            body = await _answer(call, request)
        except Exception as cause:
            self._service.llm.streams.check_engine()  # Without an engine, no line is to blame.
            failure = ApiError.of(cause)
            status, body = failure.status, failure.body()
            error = {
                "code": failure.code or body["error"]["type"],
                "message": f"line {number}: {failure}",
                "param": failure.param,
                "line": number,
            }
        return {
            "id": f"batch_req_{call.id}",
            "custom_id": custom_id,
            "response": {"status_code": status, "request_id": call.id, "body": body},
            "error": error,
        }


async def _answer(call: Call, request: Json) -> Json:
    if request.get("method", "POST") != "POST":
        raise InvalidValue("method must be POST", "method")
    endpoint = _ENDPOINTS.get(checked("url", request.get("url"), str))
    if endpoint is None:
        raise InvalidValue(f"url must be one of {', '.join(_ENDPOINTS)}", "url")
    body = checked("body", request.get("body"), Json)
    if body.get("stream"):
        raise InvalidValue("a batch cannot stream; leave stream out", "stream")
    answer = await endpoint(call, body)
    assert isinstance(answer, dict)
    return answer

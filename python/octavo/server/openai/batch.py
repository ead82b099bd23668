"""OpenAI's batch files: a request on each line in, a result on each line out."""

import asyncio
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from tqdm.auto import tqdm

from octavo.core.validation import InvalidValue, checked
from octavo.server.bodies import Json
from octavo.server.context import RequestContext
from octavo.server.endpoint import Endpoint
from octavo.server.errors import ApiError
from octavo.server.openai.errors import error_body, error_type
from octavo.server.openai.responses.store import ResponseStore
from octavo.server.openai.routes import ENDPOINTS, responses
from octavo.server.service import Service

_RESPONSES = responses.endpoint(ResponseStore(0))  # Lines run in any order, so none continues one.
_ENDPOINTS = {endpoint.path: endpoint for endpoint in (*ENDPOINTS, _RESPONSES)}


@dataclass
class BatchSummary:
    """How many lines of a batch succeeded, failed or were already done."""

    succeeded: int = 0
    failed: int = 0
    kept: int = 0
    """Lines that an earlier run answered."""
    first_failure: str | None = None


class BatchRun:
    """One run over a batch file. Results are written as they finish, so that a stop loses none.

    A request that a server would answer has that `response`, whatever its status. `error` is for a
    line that makes no request.
    """

    def __init__(self, service: Service, write: Callable[[Json], None], done: set[str]) -> None:
        self._service = service
        self._write = write
        self._done = done
        self._seen: set[str] = set()
        self._parsing = asyncio.Lock()
        self._summary = BatchSummary()

    async def run(self, lines: Iterator[tuple[int, bytes]]) -> BatchSummary:
        """Answer the lines, each of which comes with its number."""
        # Enough workers to keep the engine full. The rest of the file stays on disk.
        workers = range(2 * self._service.llm.requests.limits.max_sequences)
        with tqdm(desc="Finished lines", unit=" lines", disable=None) as self._progress:
            await asyncio.gather(*(self._work(lines) for _ in workers))
        return self._summary

    async def _work(self, lines: Iterator[tuple[int, bytes]]) -> None:
        for number, line in lines:
            with RequestContext(self._service) as context:
                result = await self._result(context, number, line)
            if result is not None:
                self._write({"id": f"batch_req_{context.id}"} | result)
                self._progress.update()

    async def _result(self, context: RequestContext, number: int, line: bytes) -> Json | None:
        custom_id = None
        try:
            async with self._parsing:  # In order, so that of two equal ids the later one fails.
                request = await context.parse(line)
            custom_id = checked("custom_id", request.get("custom_id"), str)
            if custom_id in self._seen:
                raise InvalidValue("an earlier line has this custom_id; change one", "custom_id")
            self._seen.add(custom_id)
            if custom_id in self._done:
                self._summary.kept += 1
                return None
            endpoint, body = _endpoint_of(request), checked("body", request.get("body"), Json)
        except Exception as cause:
            failure = self._failure(number, cause)
            error = {
                "code": failure.code or error_type(failure),
                "message": f"line {number}: {failure}",
                "param": failure.field,
                "line": number,
            }
            return {"custom_id": custom_id, "response": None, "error": error}
        try:
            status, answer = 200, await _answer(context, endpoint, body)
            self._summary.succeeded += 1
        except Exception as cause:
            failure = self._failure(number, cause)
            status, answer = failure.status, error_body(failure)
        response = {"status_code": status, "request_id": context.id, "body": answer}
        return {"custom_id": custom_id, "response": response, "error": None}

    def _failure(self, number: int, cause: Exception) -> ApiError:
        self._service.llm.streams.check_engine()  # Without an engine, no line is to blame.
        failure, summary = ApiError.of(cause), self._summary
        summary.failed += 1
        summary.first_failure = summary.first_failure or f"line {number}: {failure}"
        return failure


def _endpoint_of(request: Json) -> Endpoint[Any]:
    if request.get("method") not in ("POST", None):
        raise InvalidValue("method must be POST", "method")
    endpoint = _ENDPOINTS.get(checked("url", request.get("url"), str))
    if endpoint is None:
        raise InvalidValue(f"url must be one of {', '.join(_ENDPOINTS)}", "url")
    return endpoint


async def _answer(context: RequestContext, endpoint: Endpoint[Any], body: Json) -> Json:
    if body.get("stream"):
        raise InvalidValue("a batch cannot stream; leave stream out", "stream")
    answer = await endpoint(context, body)
    assert isinstance(answer, dict)
    return answer

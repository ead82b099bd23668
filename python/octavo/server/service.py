"""What routes work with: the service, and one call on it. Nothing here knows HTTP."""

import asyncio
import reprlib
import time
import uuid
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from jinja2 import TemplateSyntaxError

from octavo.core.messages import Adapter
from octavo.core.system.files import read_text
from octavo.core.validation import InvalidValue
from octavo.frontend.async_llm import AsyncLLM
from octavo.frontend.inputs.processors.text import digest_of
from octavo.server.bodies import B, Json, parse_object
from octavo.server.errors import ApiError
from octavo.server.forms import parse_form
from octavo.server.options import ApiOptions

T = TypeVar("T")

Events = AsyncGenerator[Json, None]

_LARGE_BODY_BYTES = 128 << 10
_SMALL_OUTPUT_ENTRIES = 256
_LARGE_OUTPUT_ENTRIES = 16 << 10
_TURN_SECONDS = 0.05


class ThreadPool(ThreadPoolExecutor):
    """Threads for one kind of work that must not hold up the event loop, or another kind."""

    async def run(self, work: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.wrap_future(self.submit(work, *arguments))

    async def collect(self, results: Iterator[T]) -> list[T]:
        """Run a generator, in turns with the lane's other work. Cancelling ends it."""
        collected: list[T] = []

        def take_a_turn() -> bool:
            end = time.monotonic() + _TURN_SECONDS
            for result in results:
                collected.append(result)
                if time.monotonic() > end:
                    return True
            return False

        while await self.run(take_a_turn):
            pass
        return collected


class Service:
    def __init__(self, llm: AsyncLLM, model: str, options: ApiOptions, capacity: int) -> None:
        self.llm = llm
        self.model = model
        self.names = options.served_model_name or (model,)
        self.options = options
        self.started = int(time.time())
        self.capacity = capacity
        self.open_sequences = 0
        # Large bodies and outputs queue among themselves, so that no small one waits behind them.
        self.usual_lane = ThreadPool(4, "octavo-prepare")
        self.slow_lane = ThreadPool(1, "octavo-prepare-large")
        # A new grammar may take seconds, and so would hold up either of those.
        self.grammar_lane = ThreadPool(4, "octavo-prepare-grammar")
        # So may decoding a photograph or a recording.
        self.media_lane = ThreadPool(4, "octavo-prepare-media")
        if options.chat_template is not None:
            _set_chat_template(llm.requests.tokenizer.hf, options.chat_template)
        llm.requests.chat.probe()
        self.adapters: dict[str, Adapter] = {}
        if options.enable_lora_routes and not llm.requests.limits.lora_slots:
            raise InvalidValue("--enable-lora-routes needs --enable-lora")
        for each in options.adapters():
            self.add_adapter(each.name, llm.adapters.find(each.path))

    def add_adapter(self, name: str, adapter: Adapter, replace: bool = False) -> None:
        if name in self.names or (name in self.adapters and not replace):
            raise InvalidValue(
                f"the name {reprlib.repr(name)} is taken; choose another", "lora_name"
            )
        self.adapters[name] = adapter


class RequestContext:
    """One request, from its arrival to its last byte. It holds places in the queue while open."""

    def __init__(self, service: Service, tenant: int = 0) -> None:
        self.service = service
        self.tenant = tenant
        """The number of its API key, from 1. Tenants share no cache that they could time."""
        self.id = uuid.uuid4().hex
        self.arrival = time.monotonic()
        self.adapter: Adapter | None = None
        self.lane = service.usual_lane
        self._places = 0

    def __enter__(self) -> "RequestContext":
        self.reserve(1)
        return self

    def __exit__(self, *exception: Any) -> None:
        self.service.open_sequences -= self._places

    def reserve(self, sequences: int) -> None:
        service, more = self.service, sequences - self._places
        if sequences > service.capacity:
            raise InvalidValue(
                f"prompts times n is {sequences}, over the limit of {service.capacity} "
                f"(max_open_sequences); split the request",
                "n",
            )
        if service.open_sequences + more > service.capacity:
            raise ApiError(
                429,
                f"the queue is full: {service.open_sequences} of {service.capacity} sequences are "
                f"open (max_open_sequences); try again shortly",
                code="queue_full",
            )
        service.open_sequences += more
        self._places = sequences

    def salted(self, prompts: Iterable[Any], cache_salt: str | None = None) -> list[Any]:
        """Prompts that share cached work only with those of the same tenant and salt."""
        salt = digest_of((cache_salt or "").encode(), self.tenant, cache_salt is None)
        return [prompt | {"cache_salt": salt} for prompt in prompts]

    def check_size(self, size: int) -> None:
        if size > (limit := self.service.options.max_body_bytes):
            raise ApiError(413, f"the request is over {limit} bytes (max_body_bytes); send less")

    async def parse(self, raw: bytes, form_type: str | None = None) -> Json:
        """JSON, or a form with this content type."""
        self.check_size(len(raw))
        if len(raw) > _LARGE_BODY_BYTES:
            self.lane = self.service.slow_lane
        if form_type is not None:
            return await self.offload(parse_form, raw, form_type)
        return await self.offload(parse_object, raw)

    async def write(self, entries: int, work: Callable[..., T], *arguments: Any) -> T:
        """Shape an output of so many tokens and logprobs. A small body may ask for a great many."""
        if entries <= _SMALL_OUTPUT_ENTRIES:  # Done before a thread could be woken for it.
            return work(*arguments)
        usual, slow = self.service.usual_lane, self.service.slow_lane
        return await (slow if entries > _LARGE_OUTPUT_ENTRIES else usual).run(work, *arguments)

    async def offload(self, work: Callable[..., T], *arguments: Any) -> T:
        """Run whatever takes longer for a larger request, away from the event loop."""
        return await self.lane.run(work, *arguments)


@dataclass(frozen=True)
class Endpoint(Generic[B]):
    """A route that takes JSON or a `form`, and gives JSON, a stream of it, or plain text."""

    path: str
    body: type[B]
    answer: Callable[[RequestContext, B], Awaitable[Json | Events | str]]
    form: bool = False

    async def __call__(self, context: RequestContext, fields: Json) -> Json | Events | str:
        body = await context.offload(self.body.read, fields)
        names = context.service.names
        context.adapter = context.service.adapters.get(body.model or "")
        if body.model and body.model not in names and not context.adapter:
            raise ApiError(
                404,
                f"the model {reprlib.repr(body.model)} is not served here; use {names[0]!r}",
                "model",
                "model_not_found",
            )
        return await self.answer(context, body)


def _set_chat_template(tokenizer: Any, given: str) -> None:
    inline = "{{" in given or "{%" in given
    tokenizer.chat_template = given if inline else read_text(given)
    try:
        tokenizer.apply_chat_template([{"role": "user", "content": "?"}], tokenize=False)
    except TemplateSyntaxError as error:
        name = "chat_template" if inline else given
        raise InvalidValue(f"{name}, line {error.lineno}: {error.message}") from None
    except Exception:  # It compiles, and may well refuse this conversation.
        return

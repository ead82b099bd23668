"""The state of one request."""

import time
import uuid
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from octavo.core.messages import Adapter
from octavo.core.validation import InvalidValue
from octavo.frontend.inputs.prompt_fields import digest_of
from octavo.server.bodies import Json, parse_object
from octavo.server.errors import ApiError
from octavo.server.forms import parse_form
from octavo.server.service import Service
from octavo.server.threads import ThreadPool

T = TypeVar("T")

_LARGE_BODY_BYTES = 128 << 10
_SMALL_OUTPUT_ENTRIES = 256
_LARGE_OUTPUT_ENTRIES = 16 << 10


class RequestContext:
    """One request, from its arrival to its last byte, over HTTP or from a batch file.

    Inside its `with` block, the request's sequences count against the service's capacity.
    """

    def __init__(self, service: Service, tenant: int = 0) -> None:
        self.service = service
        self.tenant = tenant
        """The number of the request's API key, or 0. Tenants share no cache they could time."""
        self.id = uuid.uuid4().hex
        self.arrival = time.monotonic()
        self.adapter: Adapter | None = None
        self.priority = 0
        self.pool = service.small_pool
        """The thread pool that suits the size of the body."""
        self._reserved = 0

    def __enter__(self) -> "RequestContext":
        self.reserve(1)
        return self

    def __exit__(self, *exception: Any) -> None:
        self.service.open_sequences -= self._reserved

    def reserve(self, sequences: int) -> None:
        """Count this many sequences as open, in place of any reserved before."""
        service, more = self.service, sequences - self._reserved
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
        self._reserved = sequences

    def salted(self, prompts: Iterable[Any], cache_salt: str | None = None) -> list[Any]:
        """Prompts that share cached work only with those of the same tenant and salt."""
        salt = digest_of((cache_salt or "").encode(), self.tenant, cache_salt is None)
        return [prompt | {"cache_salt": salt} for prompt in prompts]

    def check_size(self, size: int) -> None:
        if size > (limit := self.service.options.max_body_bytes):
            raise ApiError(413, f"the request is over {limit} bytes (max_body_bytes); send less")

    async def parse(self, raw: bytes, form_type: str | None = None) -> Json:
        """The fields of a body: JSON, or a form if `form_type` gives its content type."""
        self.check_size(len(raw))
        if len(raw) > _LARGE_BODY_BYTES:
            self.pool = self.service.large_pool
        if form_type is not None:
            return await self.offload(parse_form, raw, form_type)
        return await self.offload(parse_object, raw)

    def pool_for_output(self, entries: int) -> ThreadPool | None:
        """Where to render an output of so many tokens and logprobs, whatever the body's size.

        None if the event loop would be done before a thread could be woken.
        """
        if entries <= _SMALL_OUTPUT_ENTRIES:
            return None
        service = self.service
        return service.large_pool if entries > _LARGE_OUTPUT_ENTRIES else service.small_pool

    async def offload(self, work: Callable[..., T], *arguments: Any) -> T:
        """Run whatever takes longer for a larger request, away from the event loop."""
        return await self.pool.run(work, *arguments)

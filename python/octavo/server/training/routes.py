"""vLLM's routes for pausing, sleeping and replacing weights.

They are no `Endpoint`s: those count against the queue, which a pause may have filled.
"""

from collections.abc import Callable, Coroutine
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute

from octavo.frontend.client.rollouts import PauseMode
from octavo.frontend.training import Tag
from octavo.server.bodies import B, Json
from octavo.server.context import RequestContext
from octavo.server.errors import ApiError
from octavo.server.http.responses import read_body
from octavo.server.service import Service
from octavo.server.training.bodies import InitBody, UpdateBody
from octavo.server.training.receiver import Receiver


class _Route(APIRoute):
    """A route whose failures take the shape of the server's others."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def respond(request: Request) -> Response:
            try:
                return await handle(request)
            except RequestValidationError as error:
                first = error.errors()[0]
                name = first["loc"][1]
                raise ApiError(400, f"{name} is not valid: {first['msg']}", name) from None
            except Exception as error:
                raise ApiError.of(error) from None

        return respond


def router(service: Service) -> APIRouter:
    routes = APIRouter(route_class=_Route)
    _add_lifecycle(routes, service)
    _add_weights(routes, service)
    return routes


def _add_lifecycle(routes: APIRouter, service: Service) -> None:
    llm = service.llm

    @routes.post("/sleep")
    async def sleep(level: int = 1, mode: PauseMode = "abort") -> Json:
        await llm.sleep(level, mode)
        return {"status": "sleeping", "level": level}

    @routes.post("/wake_up")
    async def wake_up(tags: Annotated[list[Tag] | None, Query()] = None) -> Json:
        await llm.wake_up(tags)
        return {"status": "sleeping" if await llm.is_sleeping() else "awake", "tags": tags}

    @routes.get("/is_sleeping")
    async def is_sleeping() -> Json:
        return {"is_sleeping": await llm.is_sleeping()}

    @routes.post("/pause")
    async def pause(mode: PauseMode = "abort", clear_cache: bool = True) -> Json:
        await llm.rollouts.pause(mode, clear_cache, refuses=mode != "keep")
        return {"status": "paused"}

    @routes.post("/resume")
    async def resume() -> Json:
        await llm.resume_generation()
        return {"status": "resumed"}

    @routes.get("/is_paused")
    async def is_paused() -> Json:
        return {"is_paused": await llm.is_paused()}

    @routes.post("/reset_prefix_cache")
    async def reset_prefix_cache(reset_running_requests: bool = False) -> Json:
        return {"success": await llm.reset_prefix_cache(reset_running_requests)}


def _add_weights(routes: APIRouter, service: Service) -> None:
    receiver = Receiver(service.llm.rollouts)

    async def body_of(request: Request, kind: type[B]) -> B:
        context = RequestContext(service)
        return kind.read(await context.parse(await read_body(context, request)))

    @routes.get("/get_world_size")
    async def get_world_size() -> Json:
        """How many members the server adds to a trainer's group, whatever its ranks."""
        return {"world_size": 1}

    @routes.post("/init_weight_transfer_engine")
    async def init_weight_transfer_engine(request: Request) -> Json:
        await receiver.join((await body_of(request, InitBody)).init_info)
        return {"message": "joined the group"}

    @routes.post("/shutdown_weight_transfer_engine")
    async def shutdown_weight_transfer_engine() -> Json:
        await receiver.leave()
        return {"message": "left the group"}

    @routes.post("/start_weight_update")
    async def start_weight_update() -> Json:
        await receiver.start()
        return {"message": "the update is open"}

    @routes.post("/update_weights")
    async def update_weights(request: Request) -> Json:
        await receiver.receive((await body_of(request, UpdateBody)).update_info)
        return {"message": "the weights have arrived"}

    @routes.post("/finish_weight_update")
    async def finish_weight_update() -> Json:
        await receiver.finish()
        return {"message": "the new weights are in use"}

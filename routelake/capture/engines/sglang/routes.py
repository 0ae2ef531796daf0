"""The control calls over HTTP."""

from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route

from routelake.capture.engines.serving.metrics import total
from routelake.capture.engines.serving.options import known_keys
from routelake.capture.engines.sglang.control import ACTIONS, Controller
from routelake.errors import InputError, RouteLakeError


def control_routes(controller: Controller) -> list[Route]:
    def route(action: str) -> Route:
        async def endpoint(request: Request) -> JSONResponse:
            try:
                value = await _version(request) if action == "policy_version" else None
                return JSONResponse(total(await controller.ask(action, value)))
            except RouteLakeError as error:
                return JSONResponse({"error": str(error)}, 400 if isinstance(error, InputError) else 503)

        return Route(f"/routelake/{action}", endpoint, methods=["GET" if action == "stats" else "POST"])

    return [route(action) for action in ACTIONS]


async def _version(request: Request) -> Any:
    try:
        body = await request.json()
    except ValueError:
        body = None
    if not isinstance(body, dict) or "version" not in body:
        raise InputError('the body must be a JSON object such as {"version": 3}')
    return known_keys("the body", body, ["version"]).get("version")

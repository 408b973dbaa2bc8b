"""API routes whose return values are encoded by msgspec."""

from collections.abc import Awaitable, Callable, Coroutine
from functools import wraps
from typing import Any, override

import msgspec
from fastapi import Request, Response
from fastapi.routing import APIRoute

from cellsched.server.team_slots import TeamSlots

_ENCODER = msgspec.json.Encoder(decimal_format="number", enc_hook=lambda scalar: scalar.item())
"""The hook converts NumPy scalars."""


class RecordRoute(APIRoute):
    """The endpoint's annotations still define its parameters and its OpenAPI schema."""

    def __init__(self, path: str, endpoint: Callable[..., Awaitable[Any]], **options: Any) -> None:
        @wraps(endpoint)
        async def encode_response(**arguments: Any) -> Response:
            records = await endpoint(**arguments)
            if isinstance(records, Response):  # `include_router` may wrap an endpoint again
                return records
            return Response(_ENCODER.encode(records), media_type="application/json")

        super().__init__(path, encode_response, **options)

    @override
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_in_slot(request: Request) -> Response:
            await request.body()  # a slow client must not hold a slot
            slots: TeamSlots = request.app.state.services.team_slots
            async with slots.hold_slot(request.scope["identity"].team):
                return await handle(request)

        return handle_in_slot

"""Carries the API's operations over HTTP: the token, the body, and the status of each error."""

from __future__ import annotations

import hmac
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from functools import partial

import msgspec
from aiohttp import web

from tuplegrid_space import limits
from tuplegrid_space.errors import (
    Conflict,
    Full,
    Invalid,
    LeaseExpired,
    NoSuchSpace,
    TooLarge,
    TuplegridError,
)
from tuplegrid_space.service import api
from tuplegrid_space.service.keeper import Keeper

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


class Unauthorized(TuplegridError):
    pass


STATUSES: dict[type[TuplegridError], tuple[int, str]] = {
    Unauthorized: (401, "The token is missing or wrong."),
    NoSuchSpace: (404, "There is no such space."),
    TooLarge: (413, "Something is past a limit."),
    Invalid: (400, "The request cannot be used."),
    LeaseExpired: (409, "The hold has ended."),
    Conflict: (409, "The hold has ended."),
    Full: (507, "The store is full."),
    TuplegridError: (503, "NATS is out of reach."),
}


def _json(value: object, status: int = 200) -> web.Response:
    headers = {"WWW-Authenticate": "Bearer"} if status == 401 else {"Cache-Control": "no-store"}
    return web.Response(
        body=msgspec.json.encode(value), status=status, content_type="application/json", headers=headers
    )


@web.middleware
async def refusals_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except (web.HTTPNotFound, web.HTTPMethodNotAllowed) as refusal:
        refusal.content_type = "application/json"
        refusal.text = '{"error": "there is no such request; see /openapi.json"}'
        raise


def routes(keeper: Keeper, token: str) -> list[web.RouteDef]:
    def guarded(handler: Handler) -> Handler:
        async def handle(request: web.Request) -> web.StreamResponse:
            try:
                given = request.headers.get("Authorization", "").encode(errors="replace")
                if not hmac.compare_digest(given, f"Bearer {token}".encode()):
                    raise Unauthorized("the token is missing or wrong; send `Authorization: Bearer <token>`")
                return await handler(request)
            except TuplegridError as error:
                status = next(status for cls, (status, _) in STATUSES.items() if isinstance(error, cls))
                return _json({"error": str(error).encode(errors="replace").decode()}, status)
            except RecursionError:
                return _json(
                    {"error": f"the body is nested past the limit of {limits.NESTING.most} levels"}, 400
                )

        return handle

    async def spaces(_: web.Request) -> web.Response:
        await keeper.discover()
        return _json(sorted(keeper.spaces))

    operations = [
        web.route(op.method.upper(), op.path, guarded(partial(_perform, keeper, op))) for op in api.OPERATIONS
    ]
    return [web.get("/v1/spaces", guarded(spaces)), *operations]


async def _perform(keeper: Keeper, operation: api.Operation, request: web.Request) -> web.StreamResponse:
    body = [await _read(request, operation.body)] if operation.body else []
    space = await keeper.space(request.match_info["space"], create=operation.function is api.write)
    answer = operation.function(space, *body)
    return await _stream(request, answer) if isinstance(answer, AsyncGenerator) else _json(await answer)


async def _read(request: web.Request, body: type[api.Body]) -> api.Body:
    limit = limits.REQUEST_SIZE
    limit.check(request.content_length or 0)
    try:
        return msgspec.json.decode(await request.read(), type=body)
    except web.HTTPRequestEntityTooLarge:
        raise TooLarge(f"{limit.what} is past the limit of {limit.show(limit.most)}") from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise Invalid(str(error)) from None


async def _stream(request: web.Request, events: AsyncGenerator[api.Event]) -> web.StreamResponse:
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-store"})
    async with aclosing(events):
        async for event in events:
            await response.prepare(request)  # not before the first, so that a bad template still gets a 400
            await response.write(b"data: %b\n\n" % msgspec.json.encode(event))
    return response

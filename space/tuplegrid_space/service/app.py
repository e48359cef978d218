"""The service's HTTP server."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from aiohttp import web
from aiohttp.http import HttpProcessingError
from prometheus_client import CONTENT_TYPE_LATEST

from tuplegrid_space import limits
from tuplegrid_space.errors import Invalid
from tuplegrid_space.service import http, openapi
from tuplegrid_space.service.keeper import Keeper
from tuplegrid_space.service.metrics import Metrics
from tuplegrid_space.status import SpaceStatus, observe

_PAGE = Path(__file__).with_name("page")
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "Cache-Control": "no-cache",
}


def _is_our_fault(record: logging.LogRecord) -> bool:
    """aiohttp logs a request that is not HTTP with its bytes, which may hold the token."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))


def application(keeper: Keeper, token: str) -> web.Application:
    async def health(_: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def readiness(_: web.Request) -> web.Response:
        return (
            web.Response(text="ok\n")
            if keeper.connected
            else web.Response(status=503, text="NATS is out of reach\n")
        )

    async def metrics(_: web.Request) -> web.Response:
        spaces = list(keeper.spaces.values()) if keeper.connected else []
        answers = await asyncio.gather(*(observe(space.store) for space in spaces), return_exceptions=True)
        seen = [answer for answer in answers if isinstance(answer, SpaceStatus)]
        body = Metrics(
            seen, complete=keeper.connected and keeper.has_all and len(seen) == len(spaces)
        ).render()
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def description(_: web.Request) -> web.Response:
        return web.json_response(openapi.describe())

    async def page(request: web.Request) -> web.FileResponse:
        return web.FileResponse(_PAGE / (request.path.lstrip("/") or "index.html"), headers=_PAGE_HEADERS)

    app = web.Application(client_max_size=limits.REQUEST_SIZE.most, middlewares=[http.refusals_as_json])
    app.add_routes(http.routes(keeper, token))
    app.add_routes([web.get(path, page) for path in ("/", "/page.js", "/page.css")])
    app.add_routes([web.get("/openapi.json", description)])
    app.add_routes([web.get("/healthz", health), web.get("/readyz", readiness), web.get("/metrics", metrics)])
    return app


@asynccontextmanager
async def serving(keeper: Keeper, listen: str, token: str) -> AsyncIterator[str]:
    """Yields the service's address. `listen` is HOST:PORT, where port 0 picks a free one."""
    logging.getLogger("aiohttp.server").addFilter(_is_our_fault)
    host, _, port = listen.rpartition(":")
    runner = web.AppRunner(
        application(keeper, token), access_log=None, shutdown_timeout=0.5, handler_cancellation=True
    )
    await runner.setup()
    keeping = asyncio.create_task(keeper.run())
    try:
        try:
            await web.TCPSite(runner, host.strip("[]") or "127.0.0.1", int(port)).start()
        except (OSError, ValueError, OverflowError) as error:
            raise Invalid(f"cannot listen on {listen!r}: {error}; give --listen another HOST:PORT") from None
        yield f"http://{host or '127.0.0.1'}:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()
        keeping.cancel()
        await asyncio.wait([keeping])

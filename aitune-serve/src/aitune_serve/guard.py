"""What every request passes first: the API key, the limits, the metrics, and noticing that its client has left."""

from __future__ import annotations

import asyncio
import logging
import secrets
import time
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from aitune_serve.errors import RequestError
from aitune_serve.metrics import Metrics
from aitune_serve.settings import Settings

logger = logging.getLogger("aitune")

# An upload that stalls for this long gives up its place.
_BODY_TIMEOUT_S = 30
# nginx's status for a client that left, which only the metrics see.
_CLIENT_LEFT = 499


class Guard:
    """An ASGI application around `app`. Requests to `routes`, the model's, are limited and measured."""

    def __init__(self, app: ASGIApp, routes: Collection[str], settings: Settings, metrics: Metrics) -> None:
        self._app, self._routes, self._settings, self._metrics = app, routes, settings, metrics
        self._in_flight = 0
        metrics.in_flight.set_function(lambda: self._in_flight)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] == "/health":
            await self._app(scope, receive, send)
            return
        route, status, start = scope["path"], _CLIENT_LEFT, time.perf_counter()
        response_status, is_sent = 0, False

        async def send_and_note(message: Message) -> None:
            nonlocal status, response_status, is_sent
            if message["type"] == "http.response.start":
                response_status = message["status"]
            elif not message.get("more_body"):
                status, is_sent = response_status, True
            await send(message)

        try:
            self._check_key(Headers(scope=scope))
            if route in self._routes:
                await self._admit(scope, receive, send_and_note)
            else:
                await self._app(scope, receive, send)
        except RequestError as error:
            await error.response()(scope, receive, send_and_note)
        except Exception:
            if not is_sent:
                raise
            logger.exception("A request to %s failed.", route)  # the application has answered it with 500
        finally:
            if route in self._routes:
                self._metrics.note_request(route, status, time.perf_counter() - start)

    def _check_key(self, headers: Headers) -> None:
        if self._settings.api_key is None:
            return
        scheme, _, key = headers.get("authorization", "").partition(" ")
        matches = secrets.compare_digest(key.strip().encode("latin-1"), self._settings.api_key.strip().encode())
        if scheme.lower() != "bearer" or not matches:
            raise RequestError("The API key is missing or wrong. Send it as 'Authorization: Bearer KEY'.", status=401)

    async def _admit(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._in_flight >= self._settings.max_requests:
            raise RequestError(f"{self._in_flight} requests are in flight already. Try again shortly.", status=503)
        self._in_flight += 1
        try:
            body = await self._read_body(Headers(scope=scope), receive)
            if body is not None:
                await self._run_while_connected(scope, body, receive, send)
        finally:
            self._in_flight -= 1

    async def _read_body(self, headers: Headers, receive: Receive) -> bytes | None:
        """None if the client left."""
        declared = headers.get("content-length", "")
        self._check_size(int(declared) if declared.isdecimal() else 0)
        body = bytearray()
        while True:
            try:
                message = await asyncio.wait_for(receive(), _BODY_TIMEOUT_S)
            except asyncio.TimeoutError:
                raise RequestError(f"The body stalled for {_BODY_TIMEOUT_S} seconds.", status=408) from None
            if message["type"] == "http.disconnect":
                return None
            body += message.get("body", b"")
            self._check_size(len(body))
            if not message.get("more_body"):
                return bytes(body)

    def _check_size(self, size: int) -> None:
        if size > self._settings.max_body_mb * 1_000_000:
            raise RequestError(f"The body is larger than {self._settings.max_body_mb} MB.", status=413)

    async def _run_while_connected(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        # After the body, the only message left is that the client has gone, or that the response is complete.
        gone = asyncio.ensure_future(receive())
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def replay() -> Message:
            return unread.pop() if unread else await asyncio.shield(gone)

        work = asyncio.ensure_future(self._app(scope, replay, send))
        try:
            await asyncio.wait([work, gone], return_when=asyncio.FIRST_COMPLETED)
        finally:
            gone.cancel()
            work.cancel()
        await asyncio.wait([work])
        if not work.cancelled():
            work.result()

"""Prefect on SQLite answers 503 when two writes meet. Its client asks again; its UI does not."""

import asyncio
import random
from http import HTTPStatus

from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_TRIES = 30


def retry_when_busy(app: ASGIApp) -> ASGIApp:
    """Repeats such a request. That is safe, because its transaction was rolled back."""

    async def handle(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await app(scope, receive, send)
            return
        body = await Request(scope, receive).body()

        async def answered(last: bool) -> bool:
            unread: list[Message] = [{"type": "http.request", "body": body}]
            withheld = False

            async def replay() -> Message:
                return unread.pop() if unread else await receive()

            async def unless_busy(message: Message) -> None:
                nonlocal withheld
                withheld |= not last and message.get("status") == HTTPStatus.SERVICE_UNAVAILABLE
                if not withheld:
                    await send(message)

            try:
                await app(dict(scope), replay, unless_busy)
            except Exception:  # Starlette raises the error that it has just answered for
                if not withheld:
                    raise
            return not withheld

        tried = 1
        while not await answered(last=tried == _TRIES):
            await asyncio.sleep(random.uniform(0, 0.05 * tried))
            tried += 1

    return handle

"""The login of an embedded server. Without it, any local user could choose what code runs."""

import asyncio
import base64
import hmac
import json
import re
from contextlib import suppress
from http import HTTPStatus
from urllib.parse import quote

from starlette.datastructures import MutableHeaders
from starlette.requests import HTTPConnection
from starlette.responses import HTMLResponse, PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from starlette.websockets import WebSocket, WebSocketDisconnect

from trainrelay.flows.server.login import TOKEN_FILE, USER

# Any port, because an SSH tunnel has one of its own.
_LOOPBACK = re.compile(r"(localhost|127(\.[0-9]{1,3}){3}|\[::1\])(:[0-9]{1,5})?")
_COOKIE_SECONDS = 30 * 24 * 3600
_FIRST_MESSAGE_SECONDS = 30

_HOW = (
    "This server of trainrelay's needs a login. Open the address that `trainrelay ui` prints, "
    f"or give the secret in the file {TOKEN_FILE} of its home as the password"
)
_FORM = f"""\
<!doctype html>
<title>Log in</title>
<p>{_HOW}:</p>
<form><input name="token" type="password" aria-label="Secret" autofocus> <button>Log in</button>
</form>
"""


class LoginMiddleware:
    def __init__(self, app: ASGIApp, token: str) -> None:
        self.app, self._token = app, token
        # A browser sends a cookie to every port of its host. So both servers of a home share one,
        # each home's has its own name, and its value does not give the secret away.
        self._cookie_name = f"trainrelay-{self._derive('name')[:12]}"
        self._cookie_value = self._derive("value")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self.app(scope, receive, send)
            return
        request, send = HTTPConnection(scope), _never_framed(send)
        if problem := _why_foreign(request):
            answer: ASGIApp = PlainTextResponse(problem, HTTPStatus.FORBIDDEN)
        elif scope.get("method") == "GET" and _same(request.query_params.get("token"), self._token):
            answer = self._log_in(request)
        elif self._is_logged_in(request):
            await self.app(scope, receive, send)
            return
        elif _is_prefects_subscriber(request):
            await self._log_in_by_message(WebSocket(scope, receive, send), receive, send)
            return
        else:
            answer = _ask_for_login(request)
        if scope["type"] == "websocket":
            await send({"type": "websocket.close"})  # before it is accepted, this is a 403
        else:
            await answer(scope, receive, send)

    def _is_logged_in(self, request: HTTPConnection) -> bool:
        if _same(request.cookies.get(self._cookie_name), self._cookie_value):
            return True
        scheme, _, encoded = request.headers.get("authorization", "").partition(" ")
        with suppress(ValueError):
            return scheme.lower() == "basic" and self._is_pair(base64.b64decode(encoded).decode())
        return False

    def _log_in(self, request: HTTPConnection) -> Response:
        """The same page with the cookie, and without the secret in the address bar."""
        query = request.url.remove_query_params("token").query
        # A second slash would make the path another host's address.
        path = "/" + quote(request.scope["path"].lstrip("/"))
        response = RedirectResponse(f"{path}?{query}" if query else path, HTTPStatus.SEE_OTHER)
        response.set_cookie(
            self._cookie_name, self._cookie_value, _COOKIE_SECONDS, httponly=True, samesite="lax"
        )
        return response

    async def _log_in_by_message(self, socket: WebSocket, receive: Receive, send: Send) -> None:
        """The app hears of the connection only once its first message has held the secret."""
        await socket.accept("prefect")
        text, pair = "", None
        try:
            with suppress(TimeoutError, ValueError, KeyError, TypeError):
                text = await asyncio.wait_for(socket.receive_text(), _FIRST_MESSAGE_SECONDS)
                pair = json.loads(text)["token"]
        except WebSocketDisconnect:
            return
        if not (isinstance(pair, str) and self._is_pair(pair)):
            await socket.close(1008, "Unauthorized")
            return
        unread = [{"type": "websocket.receive", "text": text}, {"type": "websocket.connect"}]

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        async def already_accepted(message: Message) -> None:
            if message["type"] != "websocket.accept":
                await send(message)

        await self.app(socket.scope, replay, already_accepted)

    def _is_pair(self, user_and_password: str) -> bool:
        return _same(user_and_password.partition(":")[2], self._token)

    def _derive(self, purpose: str) -> str:
        return hmac.new(self._token.encode(), f"cookie {purpose}".encode(), "sha256").hexdigest()


def _why_foreign(request: HTTPConnection) -> str | None:
    """Why a request is not from this machine's own user, whatever login it carries."""
    host, origin = (request.headers.get(name, "").lower() for name in ("host", "origin"))
    if not _LOOPBACK.fullmatch(host):
        return "This server answers only as localhost or 127.0.0.1. Use an SSH tunnel.\n"
    if "origin" in request.headers and origin not in (f"http://{host}", f"https://{host}"):
        return "This server takes no requests from the pages of other sites.\n"
    return None


def _is_prefects_subscriber(request: HTTPConnection) -> bool:
    """Prefect's workers and watchers send their login as a first message, and not as a header."""
    return (
        "prefect" in request.scope.get("subprotocols", ())
        and request.headers.get("user-agent", "").startswith("prefect/")
        and "authorization" not in request.headers
    )


def _ask_for_login(request: HTTPConnection) -> Response:
    # A challenge would make a browser hide the page behind a dialog that explains nothing.
    if "text/html" in request.headers.get("accept", ""):
        return HTMLResponse(_FORM, HTTPStatus.UNAUTHORIZED)
    challenge = {"WWW-Authenticate": f'Basic realm="{USER}"'}
    return PlainTextResponse(f"Unauthorized. {_HOW}.\n", HTTPStatus.UNAUTHORIZED, challenge)


def _never_framed(send: Send) -> Send:
    """A page on another port could show this one, logged in, and steer the user's clicks."""

    async def with_header(message: Message) -> None:
        if message["type"] == "http.response.start":
            message.setdefault("headers", [])
            MutableHeaders(scope=message).setdefault("X-Frame-Options", "SAMEORIGIN")
        await send(message)

    return with_header


def _same(given: str | None, secret: str) -> bool:
    return hmac.compare_digest((given or "").encode(errors="replace"), secret.encode())

"""The endpoint as an ASGI application."""

import asyncio
import hmac
import logging
import re
from collections.abc import Callable, Iterable
from http import HTTPStatus
from typing import Any, TypeVar

from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from trainrelay.artifact.processor_runtime import Prediction, RawRow, RowError
from trainrelay.serving import protocol
from trainrelay.serving.batcher import Batcher
from trainrelay.serving.follower import AliasFollower
from trainrelay.serving.predictor import VersionPredictor
from trainrelay.serving.protocol import RequestError
from trainrelay.tables.values import as_json_text

log = logging.getLogger(__name__)

TOKEN_VARIABLE = "TRAINRELAY_ENDPOINT_TOKEN"

T = TypeVar("T")
_SHORT_BODY_BYTES = 1 << 14

# A web page can reach loopback by pointing its own domain there. These names cannot be its own.
_LOCAL_HOST = re.compile(r"([^.]*|.*\.localhost|127(\.\d+){3})(:\d+)?", re.IGNORECASE)


class Endpoint:
    def __init__(
        self, follower: AliasFollower, batcher: Batcher, max_body_bytes: int, token: str | None
    ) -> None:
        self._follower, self._batcher = follower, batcher
        self._max_body_bytes, self._token = max_body_bytes, token
        self.app = Starlette(
            routes=[
                Route("/invocations", self._invocations, methods=["POST"]),
                Route("/ping", self._ping),
                Route("/health", self._ping),
            ]
        )

    async def _ping(self, request: Request) -> Response:
        """A load balancer has no token, so it gets an answer, but not the version."""
        predictor = None if self._refusal(request) else self._follower.current
        return Response("\n", headers=_headers(predictor), media_type="application/json")

    async def _invocations(self, request: Request) -> Response:
        if refusal := self._refusal(request):
            return _json(refusal.as_json(), None, refusal.status)
        predictor = self._follower.current
        try:
            answer = self._answer_tensors if predictor.takes_tensors else self._answer_rows
            return _json({"predictions": await answer(request, predictor)}, predictor)
        except RequestError as error:
            if error.status == HTTPStatus.INTERNAL_SERVER_ERROR:
                log.warning("version %s: %s", predictor.version, error)
            return _json(error.as_json(), predictor, error.status)

    def _refusal(self, request: Request) -> RequestError | None:
        if self._token:
            scheme, _, given = request.headers.get("authorization", "").partition(" ")
            is_right = hmac.compare_digest(given.strip().encode("latin-1"), self._token.encode())
            if scheme.lower() != "bearer" or not is_right:
                problem = f"send the header Authorization: Bearer, and then {TOKEN_VARIABLE}"
                return RequestError(problem, HTTPStatus.UNAUTHORIZED)
        elif not _LOCAL_HOST.fullmatch(request.headers.get("host", "")):
            problem = f"without {TOKEN_VARIABLE}, this endpoint answers only as localhost"
            return RequestError(problem, HTTPStatus.FORBIDDEN)
        return None

    async def _body(self, request: Request) -> bytes:
        """uvicorn discards what is not read, so a client that is still sending gets the 413."""
        body, limit = bytearray(), self._max_body_bytes
        if int(request.headers.get("content-length", 0)) <= limit:
            try:
                async for chunk in request.stream():
                    body += chunk
                    if len(body) > limit:
                        break
                else:
                    return bytes(body)
            except ClientDisconnect:
                raise RequestError("the body was cut short") from None
        problem = f"the body is larger than {limit / 1e6:g} MB; send less, or raise --max-body-mb"
        raise RequestError(problem, HTTPStatus.REQUEST_ENTITY_TOO_LARGE)

    async def _read(
        self, request: Request, predictor: VersionPredictor, parse: Callable[..., T]
    ) -> T:
        """A long body is parsed on a thread, so that other requests are answered meanwhile."""
        body = await self._body(request)
        arguments = body, request.headers.get("content-type", ""), predictor
        if len(body) <= _SHORT_BODY_BYTES:
            return parse(*arguments)
        return await asyncio.to_thread(parse, *arguments)

    async def _answer_rows(self, request: Request, predictor: VersionPredictor) -> Any:
        """A long request goes a batch at a time, so that the others get their turns."""
        rows, examples = await self._read(request, predictor, _typed_rows)
        size = predictor.batch_size(self._batcher.batch_size)
        predictions: list[Prediction] = []
        for start in range(0, len(rows), size):
            if start and await request.is_disconnected():
                raise RequestError("the client has gone")
            answers = await self._batcher.predict(predictor, rows[start : start + size])
            predictions += _unless_bad(answers, start)
        self._follower.examples.extend(examples)
        return predictions

    async def _answer_tensors(self, request: Request, predictor: VersionPredictor) -> Any:
        """Each request runs alone: nothing has proved that this model keeps its rows apart."""
        inputs = await self._read(request, predictor, protocol.read_tensors)
        answer = await self._batcher.call(lambda: predictor.predict_tensors(inputs))
        if isinstance(answer, RowError):
            raise RequestError.of_row(answer)
        self._follower.examples.append(dict(zip(predictor.fields, inputs, strict=True)))
        return answer


def _typed_rows(
    body: bytes, content_type: str, predictor: VersionPredictor
) -> tuple[list[RawRow], list[Any]]:
    """Every row in its fields' types, and the first as it was sent."""
    sent = protocol.read_rows(body, content_type, predictor)
    return _unless_bad(map(predictor.read, sent), 0), sent[:1]


def _unless_bad(answers: Iterable[dict[str, Any] | RowError], start: int) -> list[dict[str, Any]]:
    good = []
    for index, answer in enumerate(answers, start):
        if isinstance(answer, RowError):
            raise RequestError.of_row(answer, index)
        good.append(answer)
    return good


def _json(
    content: Any, predictor: VersionPredictor | None, status: int = HTTPStatus.OK
) -> Response:
    challenge = {"WWW-Authenticate": "Bearer"} if status == HTTPStatus.UNAUTHORIZED else {}
    headers = _headers(predictor) | challenge
    return Response(as_json_text(content), status, headers, "application/json")


def _headers(predictor: VersionPredictor | None) -> dict[str, str]:
    return {"X-Model-Version": str(predictor.version)} if predictor else {}

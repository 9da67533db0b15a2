"""`trainrelay endpoint`, which imports neither torch nor Prefect."""

import os
from collections.abc import Iterator
from typing import Annotated

from cyclopts import Parameter

from trainrelay.cli.commands.predict import BatchSize, ModelAddress, parse_reference
from trainrelay.cli.console import console_display
from trainrelay.cli.options import Json
from trainrelay.cli.result import CommandResult
from trainrelay.errors import UsageError


def endpoint(
    model: ModelAddress,
    /,
    *,
    port: Annotated[int, Parameter(help="By default 5001. 0 takes a free one.")] = 5001,
    host: Annotated[
        str, Parameter(help="By default 127.0.0.1. Off loopback, set TRAINRELAY_ENDPOINT_TOKEN.")
    ] = "127.0.0.1",
    poll: Annotated[float, Parameter(help="Read the alias every POLL seconds; by default 2.")] = 2,
    max_body_mb: Annotated[float, Parameter(help="Refuse a larger request; by default 32.")] = 32,
    batch_size: BatchSize = None,
    json: Json = False,
) -> Iterator[CommandResult]:
    for option, value, least, most in [
        ("--port", port, 0, 65535),
        ("--poll", poll, 0.01, 86400),
        ("--max-body-mb", max_body_mb, 0.001, 10_000),
    ]:
        if not least <= value <= most:
            raise UsageError(f"{option} takes a number from {least} to {most}")
    with console_display():
        reference = parse_reference(model)
        from trainrelay.serving import app, server
        from trainrelay.serving.batcher import Batcher
        from trainrelay.serving.follower import AliasFollower

        token = os.environ.get(app.TOKEN_VARIABLE, "").strip()
        with server.listen(host, port, bool(token)) as listener:
            follower = AliasFollower(reference, poll)
            served = app.Endpoint(follower, Batcher(batch_size), int(max_body_mb * 1e6), token)
            name, version = reference.model.name, follower.current.version
            url = server.url_of(listener)
            text = f"version {version} of {name} answers at {url}/invocations\nCtrl-C stops it."
            yield CommandResult({"model": name, "version": version, "url": url}, text)
            with follower.following():
                server.create_server(served.app).run([listener])

"""Spares a command that a test starts the seconds that it takes to import torch."""

from trainrelay.process import fork_server


def with_fork_server(options):
    """Popen's `options`, changed so that the command borrows this process's fork server."""
    variables, descriptor = fork_server.lend()
    return options | {"env": options.get("env", {}) | variables, "pass_fds": [descriptor]}

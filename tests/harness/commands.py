"""Spares a command that a test starts the seconds that it takes to import torch."""

from trainrelay.process import fork_server


def with_fork_server(options):
    """Popen's `options`, changed so that the command borrows this process's fork server."""
    variables, descriptor = fork_server.lend()
    return options | {"env": options.get("env", {}) | variables, "pass_fds": [descriptor]}


def preload(*modules):
    """Have the fork server import `modules` now, so that no later child imports them again."""
    for module in modules:
        fork_server.fork(module, ())

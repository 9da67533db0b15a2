"""What a container makes of the variables that its worker has passed on."""

import os

import pytest

from trainrelay.flows.deployment import job_environment

TEMPORARY = {"AWS_ACCESS_KEY_ID": "w", "AWS_SECRET_ACCESS_KEY": "w", "AWS_SESSION_TOKEN": "w"}
LASTING = {"AWS_ACCESS_KEY_ID": "job", "AWS_SECRET_ACCESS_KEY": "job"}
USER, PASSWORD, TOKEN = (f"MLFLOW_TRACKING_{each}" for each in ("USERNAME", "PASSWORD", "TOKEN"))


@pytest.mark.parametrize(
    ("workers", "own", "expected"),
    [
        (TEMPORARY, {}, TEMPORARY),
        (TEMPORARY, LASTING, LASTING),
        ({USER: "w", PASSWORD: "w"}, {TOKEN: "job"}, {USER: "w", TOKEN: "job"}),
        ({PASSWORD: "w"}, {USER: "job"}, {USER: "job", PASSWORD: "w"}),
    ],
)
def test_a_jobs_own_login_is_not_mixed_with_the_workers(monkeypatch, workers, own, expected):
    variables = own | {f"TRAINRELAY_WORKER_{name}": value for name, value in workers.items()}
    with monkeypatch.context() as patch:
        patch.setattr(os, "environ", variables)
        job_environment.adopt()
    assert variables == expected

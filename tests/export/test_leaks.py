"""No credential ships with a model, and nothing of the user's is altered to keep one out."""

import pytest
from torch import nn

from tests.export import data, models
from trainrelay.disk.checksum import file_sha256
from trainrelay.errors import RecipeError

TOKEN = "hf_Zq81mXk27LpWv04Tr59BnYc3"


class KeepsToken(nn.Module):
    """Scripting stores its attributes. Tracing stores only what `forward` computes."""

    def __init__(self, token):
        super().__init__()
        self.token, self.head = token, nn.Linear(6, 3)

    def forward(self, x):
        return self.head(x)


@pytest.fixture
def keeps_token(monkeypatch):
    monkeypatch.setenv("MY_TOKEN", TOKEN)
    monkeypatch.setattr(models, "KeepsToken", KeepsToken, raising=False)
    return "KeepsToken", {"token": "${MY_TOKEN}"}


def shipped_bytes(shipped):
    return b"".join((shipped.folder / name).read_bytes() for name in shipped.report["files"])


def test_a_file_that_holds_a_token_is_refused(ship, keeps_token):
    shipped = ship(keeps_token, format="torchscript", only="script")
    assert not shipped.passed
    assert "model.pt holds the credential in the variable MY_TOKEN" in shipped.text
    assert TOKEN not in str(shipped.report)


def test_a_model_that_keeps_a_token_ships_without_it(ship, keeps_token):
    shipped = ship(keeps_token, format="torchscript")
    shipped.assert_right()
    assert TOKEN.encode() not in shipped_bytes(shipped)
    assert not hasattr(shipped.module, "token")


def test_hidden_files_in_a_folder_stay_out_and_the_report_says_so(ship, tmp_path):
    (tmp_path / "assets/.git").mkdir(parents=True)
    for name in (".env", ".git/config", "prod.env", "labels.txt"):
        (tmp_path / "assets" / name).write_text("text")
    shipped = ship("Linear", only="trace", files=["assets"])
    assert list(shipped.metadata["files"]) == ["assets/labels.txt", "model.onnx"]
    assert "leaves out assets/.env, assets/.git, assets/prod.env" in shipped.text


def test_a_credential_that_a_target_writes_is_refused(ship, monkeypatch):
    monkeypatch.setenv("GITHUB_PAT", TOKEN)
    monkeypatch.setattr(
        models, "write", lambda folder: (folder / "hub.json").write_text(TOKEN), raising=False
    )
    with pytest.raises(RecipeError, match=r"hub\.json holds the credential in the variable GITHUB"):
        ship("Linear", only="trace", files=[{"target": "tests.export.models:write"}])


def test_a_file_that_was_scanned_is_scanned_again_only_if_it_has_changed(
    ship, monkeypatch, tmp_path
):
    monkeypatch.setenv("GITHUB_PAT", TOKEN)
    (file := tmp_path / "hub.json").write_text(TOKEN)
    options = {"only": "trace", "files": ["hub.json"], "scanned": {"hub.json": file_sha256(file)}}
    assert ship("Linear", **options).passed
    file.write_text(f"{TOKEN} ")
    with pytest.raises(RecipeError, match=r"hub\.json holds the credential"):
        ship("Linear", **options)


def test_preprocessing_ships_as_it_was_given(ship, monkeypatch):
    monkeypatch.setenv("EOS_TOKEN", "<|endoftext|>")
    given = {"vocabulary": {"/home/cart": 0, "/media/cart": 1, "/tmp": 2}, "end": "<|endoftext|>"}
    monkeypatch.setattr(data.Rows, "preprocessing", given)
    assert ship("Linear", only="trace").metadata["preprocessing"] == given


def test_preprocessing_that_holds_a_credential_is_refused_and_not_altered(ship, monkeypatch):
    monkeypatch.setenv("HF_TOKEN_READ", TOKEN)
    monkeypatch.setattr(data.Rows, "preprocessing", {"tokenizer": {"token": TOKEN}})
    shipped = ship("Linear", only="trace")
    assert not shipped.passed
    assert "preprocessing holds the credential in the variable HF_TOKEN_READ" in shipped.text


def test_preprocessing_that_holds_an_address_with_a_password_is_refused(ship, monkeypatch):
    monkeypatch.setattr(data.Rows, "preprocessing", {"from": "postgresql://me:hunter2@db/shop"})
    shipped = ship("Linear", only="trace")
    assert not shipped.passed and "preprocessing holds an address with a cred" in shipped.text

import pytest

from trainrelay.recipe.identity import describe_differences, identity


@pytest.mark.parametrize(
    ("written", "held", "value"),
    [
        ("${X}", "/data/é", "/data/é"),
        ("${X}/train", "7", "7/train"),
        ("${X}", "1e-3", 0.001),
        ("${X}", "007", "007"),
        ("${X}", "false", False),
        ("${X}", "[a, b]", "[a, b]"),
        ("${X}", "${HOME}", "${HOME}"),
        ("${X:-4}", "", 4),
        ("${UNSET:-}", "", ""),
        ("$${X}", "a", "${X}"),
    ],
)
def test_variables_are_read(loaded, monkeypatch, written, held, value):
    monkeypatch.setenv("X", held)
    assert loaded("", f"model.args.x={written}").recipe.model.args == {"x": value}


def test_a_missing_variable_is_named(refusal):
    assert "r.yaml:12: seed needs the environment variable UNSET" in refusal("seed: ${UNSET}")


def test_what_a_variable_holds_is_neither_stored_nor_shown(loaded, refusal, monkeypatch):
    monkeypatch.setenv("TOKEN", "hunter2")
    source = loaded("", "model.args.token=${TOKEN}")
    assert b"${TOKEN}" in source.yaml()
    assert "hunter2" not in f"{source.yaml()}{identity(source)}{refusal('seed: ${TOKEN}')}"


def test_a_path_from_a_variable_may_change_on_resume_but_a_rate_may_not(loaded, monkeypatch):
    def settings(root, rate):
        monkeypatch.setenv("ROOT", root)
        monkeypatch.setenv("RATE", rate)
        return identity(loaded("", "model.args.root=${ROOT}", "train.optimizer.args.lr=${RATE}"))

    assert settings("/a", "0.1") == settings("/b", "0.1")
    (changed,) = describe_differences(settings("/a", "0.1"), settings("/a", "0.2"))
    assert changed.startswith("train.optimizer.args.lr: was ${RATE}")

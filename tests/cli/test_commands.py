"""Every command's arguments and answer, in this process. `test_run` has real processes."""

import json
import logging
import os
import signal
import subprocess
import sys
import warnings

import jsonschema
import pytest
from ruamel.yaml import YAML

from tests.harness import pages
from tests.harness.project import Finished
from trainrelay.checkpoint.protocol.history import read_history
from trainrelay.cli import app
from trainrelay.process import fork_server


@pytest.fixture
def cli(project, monkeypatch, capsys):
    logger = logging.getLogger("trainrelay")
    monkeypatch.setattr(logger, "propagate", logger.propagate)
    monkeypatch.setattr(logger, "level", logger.level)
    monkeypatch.setattr(fork_server, "stop", lambda: None)  # the other tests share it
    monkeypatch.setattr(os, "_exit", sys.exit)

    def cli(*arguments):
        monkeypatch.setattr(sys, "argv", ["trainrelay", *map(str, arguments)])
        handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
        environment = dict(os.environ)
        loggers = [logging.getLogger(name) for name in ("", "trainrelay")]
        before = [each.handlers[:] for each in loggers]
        capsys.readouterr()
        with pytest.raises(SystemExit) as ending, warnings.catch_warnings():
            app.main()
        for number, handler in handlers.items():
            signal.signal(number, handler)
        os.environ.clear()
        os.environ.update(environment)
        for each, kept in zip(loggers, before, strict=True):
            each.handlers = kept
        return Finished(ending.value.code, *capsys.readouterr())

    return cli


def test_help_imports_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "trainrelay", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "cyclopts" in imported
    assert not imported & {"torch", "prefect", "mlflow", "numpy", "onnx", "pydantic"}
    for name in ("run", "resume", "show", "weights", "serve", "init", "check", "doctor"):
        assert f" {name} " in done.stdout


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        (["run"], "usage", "trainrelay run --help"),
        (["rnu", "digits"], "usage", "rnu"),
        (["run", "digts"], "recipe", "no such recipe; did you mean digits?"),
        (["run", "digits", "train.epoch=3"], "recipe", "did you mean train.epochs?"),
        (["check", "digits", "train.epochs"], "recipe", "write it as key.path=value"),
        (["resume"], "usage", "there is no unfinished run"),
        (["show", "x' OR '1'='1"], "usage", "no run x' OR '1'='1 in"),
        (["weights", "one"], "usage", "--output"),
        (["weights", "one@first", "-o", "w"], "usage", "after @ comes best, latest or a step"),
        (["promote", "tiny", "two"], "usage", "two"),
    ],
)
def test_bad_usage_exits_2_with_one_json_object(cli, project, arguments, kind, message):
    done = cli(*arguments, "--json")
    assert (done.code, done.json["error"]["kind"]) == (2, kind)
    assert message in done.json["error"]["message"]
    assert "Traceback" not in done.err
    assert not project.home.exists()


def test_show_weights_and_verify_read_a_run_without_its_code(cli, project):
    project.use_mlflow()
    run = project.train().run
    (project.folder / "tiny.py").write_text("raise SystemExit")
    assert [each["id"] for each in cli("show", "--json").json["runs"]] == ["one"]
    assert run.run_id in cli("show").out
    report = cli("--json", "show", run.run_id).json
    assert (report["status"], report["step"]) == ("finished", 21)
    assert "tiny: finished at step 21" in cli("show", "one").out
    assert cli("weights", "one@latest", "-o", "w.safetensors", "--json").json["step"] == 21
    missing = cli("weights", "one@3", "-o", "w.safetensors")
    assert missing.code == 2 and "21" in missing.err
    assert cli("verify", "one", "--json").json["intact"] is True

    shard = run.files.local(read_history(run).live[-1].shard_paths[0])
    shard.write_bytes(shard.read_bytes()[:-1])
    damaged = cli("verify", "one", "--json")
    assert (damaged.code, damaged.json["intact"]) == (1, False)
    assert damaged.json["damage"][0].startswith("step 21: ")


@pytest.mark.slow
def test_export_promote_and_rollback(cli, project, prefect_url, monkeypatch):
    project.flow("promote={}")
    assert not project.flow("promote={}", "train.optimizer.args.lr=1e-6", id="two")["promoted"]
    monkeypatch.setenv("PREFECT_API_URL", prefect_url)
    again = cli("export", "one", "export.formats=[torchscript]", "--json")
    assert [(e["format"], e["passed"]) for e in again.json["exports"]] == [("torchscript", True)]
    project.flow("export.formats=[]", id="unregistered")
    assert "resume" not in cli("export", "unregistered", "export.formats=[torchscript]").out
    declined = cli("promote", "tiny", 2)
    assert (declined.code, "not promoted" in declined.out) == (0, True)
    assert cli("promote", "tiny", 2, "--force", "--json").json["promoted"] is True
    back = cli("rollback", "tiny", "--json").json
    assert (back["version"], back["previous"]) == (1, 2)


def test_the_starter_passes_check_and_init_overwrites_nothing(cli, project):
    assert cli("init", "my folder").out.count("'my folder/recipe.yaml'") == 2
    done = cli("check", "my folder/recipe.yaml", "--json")
    assert done.code == 0, done.err
    assert [done.json["resumes"][0]["exact"], done.json["exports"][0]["passed"]] == [True, True]
    assert done.json["exports"][0]["processor"]["prediction_fields"] == ["label", "score"]
    assert not project.home.exists()

    mine = project.root / "my folder/my_code.py"
    mine.write_text("mine")
    assert cli("init", "my folder").code == 2
    assert cli("init", "my folder", "--schema").code == 0
    assert mine.read_text() == "mine"


@pytest.mark.parametrize(
    ("line", "code"),
    [
        ("self.calls = getattr(self, 'calls', 0) + self.training", 1),
        ("x = x + torch.rand(6)", 3),
    ],
)
def test_check_exits_with_what_it_found(cli, project, line, code):
    text = f"""
        import tiny, torch
        class Net(tiny.Net):
            def forward(self, x):
                {line}
                return super().forward(x)
    """
    project.write("mine.py", text)
    formats = "onnx" if code == 3 else "[]"
    done = cli("check", project.recipe, "model.target=mine:Net", f"export.formats={formats}")
    assert done.code == code
    assert done.out.count("FAILED") == 1


def test_the_schema_takes_every_example_and_marks_a_misspelt_key(cli, project):
    cli("init", "new")
    schema = json.loads((project.root / "new/recipe.schema.json").read_text())
    recipes = [*(pages.DOCS.parent / "configs").glob("*.yaml"), project.root / "new/recipe.yaml"]
    texts = [file.read_text() for file in recipes]
    for page in ("recipe.md", "own-code.md", "tutorial.md"):
        texts += pages.blocks(page, "yaml")
    texts.append("train: {ema: 0.9, freeze: body, epochs: '${N}'}\nexport: {output: out}")
    validator = jsonschema.Draft202012Validator(schema)
    for text in texts:
        validator.validate(YAML(typ="safe", pure=True).load(text))
    for wrong in ({"train": {"epoch": 1}}, {"export": {"formats": ["x"]}}, {"stages": [{"x": 1}]}):
        assert not validator.is_valid(wrong)


def test_doctor_finds_nothing_wrong_here_and_makes_no_home(cli, project):
    done = cli("doctor", "--json")
    found = {each["topic"]: each["message"] for each in done.json["findings"]}
    assert "loads CPUExecutionProvider" in found["onnxruntime"]
    assert {"packages", "cpu", "home", "mlflow", "prefect"} < found.keys()
    wrong = {each["topic"] for each in done.json["findings"] if not each["ok"]}
    assert wrong <= {"gpu", "home"}  # a driver without a GPU, or a disk that is nearly full
    assert not project.home.exists()

"""Which changes to a variable a resume accepts."""

import pytest

from trainrelay.errors import RecipeError
from trainrelay.recipe.identity import identity
from trainrelay.recipe.load import load
from trainrelay.runs import lifecycle
from trainrelay.runs.context import verify_stored
from trainrelay.runs.pinned import variables

MODEL = "model={target: mine:make, args: {act: '${ACT:-ReLU}'}}"
MINE = "import tiny\ndef make(act): return tiny.Net()\ndef listing(path): return path"


@pytest.fixture
def changes(project, monkeypatch):
    for name in ("a/rows.csv", "b/rows.csv", "ReLU/log.txt"):
        project.write(name, "")

    def changes(setting, before, now):
        def pins(values):
            with monkeypatch.context() as patch:
                patch.delenv("PYTEST_CURRENT_TEST")  # it quotes the case, with its credentials
                for name, value in (each.split("=", 1) for each in values.split(" & ") if each):
                    patch.setenv(name, value.replace("HERE", str(project.folder)))
                return variables.pin_variables(load(project.recipe, [setting]))

        return variables.describe_changes(pins(before), pins(now))

    return changes


@pytest.mark.parametrize(
    ("setting", "before", "now"),
    [
        ("model.args.act=${X:-GELU}", "X=Tanh", ""),
        ("model.args.act=${X}", "X=Tanh", "X=ReLU"),  # though a folder has that name
        ("model.args.act.ref=torch.nn:${X}", "X=Tanh", "X=GELU"),
        ("model.args.acts=[a, '${X}']", "X=Tanh", "X=GELU"),
        ("model.args.name=${X}", "X=owner/one", "X=owner/two"),
        ("model.args.vocabulary=${X:-}", "X=HERE/a", ""),
        ("model.args.end=${EOS_TOKEN}", "EOS_TOKEN=endoftext", "EOS_TOKEN=endofturn"),
        ("model.args.route=${X}", "X=/cart/one", "X=/cart/two"),
        ("stages=[{model: {args: {act: '${X}'}}}, {}]", "X=Tanh", "X=GELU"),
        ("data.val.args.column=${LABEL_KEY}", "LABEL_KEY=category", "LABEL_KEY=language"),
        ("data.train.args.noise=${X}", "X=0.1", "X=0.2"),
        ("data.train.args.flip=${X}", "X=true", "X=false"),
        ("data.train.args.url=db://u:${PW}@h/${X}", "PW=a & X=one", "PW=b & X=two"),
        ("data.train.args.url=${X}", "X=db://u:secret@h/one", "X=db://u:secret@h/two"),
        ("data.train.args.url=${X}", "X=https://h/f?day=1", "X=https://h/f?day=2"),
    ],
)
def test_text_that_decides_the_result_is_pinned(changes, setting, before, now):
    assert len(changes(setting, before, now)) == 1
    assert changes(setting, before, before) == []


@pytest.mark.parametrize(
    ("setting", "before", "now"),
    [
        ("model.args.act=${X:-GELU}", "X=GELU", ""),
        ("data.train.args.noise=${X}", "X=1e-1", "X=0.1"),
        ("export.preprocessing=${X}", "X=one", "X=two"),
        ("train.device=${X}", "X=auto", "X=cpu"),
        ("data.train.args.root=${X}", "X=HERE/a", "X=b"),
        ("data.train.args.file=${X}/absent.csv", "X=HERE/a", "X=HERE/b"),
        ("data.train.args.file=${X}/rows.csv", "X=a", "X=b"),
        ("data.train.args.files=${X}", "X=a/*.csv", "X=HERE/b/*.csv"),
        ("data.train.args.url=${X}", "X=sqlite:///HERE/a/rows.csv", "X=sqlite:///HERE/b/rows.csv"),
        ("data.train.args.cache=${X}", "X=HERE/not yet", "X=HERE/b"),
        ("data.train.args.cache=./${X}/rows.csv", "X=not yet", "X=b"),
        ("data.train.args.port=${X}", "X=5432", "X=5433"),
        ("model.args.x=${HF_TOKEN:-}", "", "HF_TOKEN=hf_abcdefgh"),
        ("model.args.x=${MY_TOKEN}", "MY_TOKEN=one", "MY_TOKEN=two"),
        ("data.train.args.password=${X}", "X=one", "X=two"),
        ("data.train.args={user: '${X}', password: '${Y}'}", "X=a & Y=b", "X=c & Y=d"),
        ("data.train.args.url=db://${X}:${Y}@h/t", "X=a & Y=b", "X=c & Y=d"),
        ("data.train.args.url=${X}", "X=db://u:secret@h/t", "X=db://v:rotated@h/t"),
        ("data.train.args.url=${X}", "X=https://h/f?se=1&sig=ab", "X=https://h/f?se=2&sig=cd"),
        ("data.train.args.dsn=${X}", "X=host=h password=one", "X=host=h password=two"),
    ],
)
def test_paths_credentials_and_harmless_settings_may_change(changes, setting, before, now):
    assert changes(setting, before, now) == []


def test_resume_without_the_variable_is_refused_until_it_is_back(project, monkeypatch):
    project.write("mine.py", MINE)
    monkeypatch.setenv("ACT", "Softsign")
    context = project.open(MODEL)
    assert identity(context.loaded)["model.args.act"] == "${ACT:-ReLU}"
    stored = [file.read_bytes() for file in project.store.root.rglob("*") if file.is_file()]
    assert not any(b"Softsign" in content for content in stored)
    monkeypatch.delenv("ACT")
    for again in (lambda: project.open(MODEL), lambda: lifecycle.reopen(project.store, "one", [])):
        with pytest.raises(RecipeError, match=r"model.args.act: \$\{ACT\} holds another value"):
            again()
    assert lifecycle.reopen_as_stored(project.store, "one").run.run_id == context.run.run_id
    monkeypatch.setenv("ACT", "Softsign")
    assert lifecycle.reopen(project.store, "one", []).recipe.model.args == {"act": "Softsign"}
    context.run.files.put(context.run.files.list("variables")[0], b"{}")
    assert len(list(verify_stored(context.run))) == 1


def test_run_of_the_last_release_is_pinned_by_its_next_resume(project, monkeypatch):
    project.write("mine.py", MINE)
    run = project.open(MODEL).run
    (project.store.root / run.run_id / "records" / "variables.0001").unlink()
    lifecycle.reopen(project.store, "one", [])  # as an export does, which must pin nothing
    monkeypatch.setenv("ACT", "Tanh")
    lifecycle.adopt_recipe_and_code(lifecycle.reopen(project.store, "one", []))
    monkeypatch.delenv("ACT")
    with pytest.raises(RecipeError, match="holds another value"):
        lifecycle.reopen(project.store, "one", [])


def test_mistyped_path_may_be_mended_until_something_is_made_from_it(project, monkeypatch):
    project.write("mine.py", MINE)

    def opened(path, id):
        monkeypatch.setenv("DATA", path)
        return project.open("data.prepare={target: mine:listing, args: {path: '${DATA}'}}", id=id)

    opened("mien.py", "unused")
    lifecycle.prepare_data(opened("mine.py", "unused"))
    assert opened("tiny.py", "unused").stored("prepared") == "mine.py"
    lifecycle.prepare_data(opened("mien.py", "used"))
    with pytest.raises(RecipeError, match="holds another value"):
        opened("mine.py", "used")


def test_run_with_a_written_password_resumes_as_stored_or_from_a_variable(project, monkeypatch):
    project.write("mine.py", "def rows(password): return {'url': f'db://me:{password}@host/rows'}")
    prepare = "data.prepare={target: mine:rows, args: {password: '%s'}}"
    with monkeypatch.context() as last_release:
        last_release.setattr("trainrelay.recipe.merge.refuse_credentials", lambda *_: None)
        result = {"url": "db://me:swordfish@host/rows"}
        project.open(prepare % "swordfish").store_once("prepared", lambda: result)
    lifecycle.prepare_data(context := lifecycle.reopen(project.store, "one", []))
    assert context.stored("prepared") == result
    monkeypatch.setenv("X", "another")
    with pytest.raises(RecipeError, match=r"password: was \*\*\*, is now \$\{X\}"):
        project.open(prepare % "${X}")
    monkeypatch.setenv("X", "swordfish")
    assert project.open(prepare % "${X}").run.run_id == context.run.run_id

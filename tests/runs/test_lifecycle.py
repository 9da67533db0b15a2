import subprocess

import pytest

from trainrelay.errors import Damaged, RecipeError, UsageError
from trainrelay.recipe.load import load
from trainrelay.runs import lifecycle, provenance
from trainrelay.runs.context import verify_stored
from trainrelay.store.status import RunOutcome, record_outcome


def test_run_is_identified_by_its_name_and_id(project):
    one = project.open().run.run_id
    assert project.open().run.run_id == one
    assert len({one, project.open(id="two").run.run_id, project.open("name=other").run.run_id}) == 3


@pytest.mark.parametrize("id", ["", " ", "a\nb", "x" * 201])
def test_unusable_id_is_refused(project, id):
    with pytest.raises(UsageError, match="an id is 1 to 200 printable characters"):
        project.open(id=id)


def test_id_is_only_text(project):
    project.use_mlflow()
    id = '../it\'s `a` "b" 100% {x} é'
    assert project.open(id=id).run.run_id == lifecycle.reopen(project.store, id, []).run.run_id


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.target=tiny:Nett", "tiny has no Nett; did you mean Net"),
        ("monitor.metric=acuracy", "the objective has no acuracy; did you mean accuracy"),
        ("promote.require={acuracy: {min: 1}}", "the objective has no acuracy"),
        ("stages=[{monitor: {metric: lost}}, {}]", "the objective has no lost"),
        ("objective.target=tiny:Net", "objective has no method inputs"),
        ("export.files=[notes.txt]", "there is no file notes.txt"),
    ],
)
def test_bad_recipe_is_refused_before_a_run_exists(project, override, message):
    with pytest.raises(RecipeError, match=message):
        project.open(override)
    assert project.store.search() == []


def test_refusal_lists_every_difference_and_keeps_the_stored_recipe(project):
    run = project.open().run
    stored = run.files.get("recipe.yaml")
    with pytest.raises(RecipeError) as raised:
        project.open("seed=4", "train.epochs=5", "data.workers=3")
    assert sorted(str(raised.value).splitlines()[1:-1]) == [
        "  seed: was not set, is now 4",
        "  train.epochs: was 3, is now 5",
    ]
    assert run.files.get("recipe.yaml") == stored


def test_allowed_change_is_kept_for_the_next_resume(project):
    project.open()
    lifecycle.adopt_recipe_and_code(lifecycle.reopen(project.store, "one", ["data.workers=3"]))
    assert lifecycle.reopen(project.store, "one", []).recipe.data.workers == 3


def test_run_keeps_its_name(project):
    project.open()
    with pytest.raises(RecipeError, match="was tiny, is now other"):
        lifecycle.reopen(project.store, "one", ["name=other"])


def test_variables_are_stored_unexpanded(project, monkeypatch):
    monkeypatch.setenv("WHERE", "/private/place")
    project.open("export.output='${WHERE}'")
    files = [file for file in project.store.root.rglob("*") if file.is_file()]
    assert files and not any(b"/private/place" in file.read_bytes() for file in files)
    monkeypatch.setenv("WHERE", "/elsewhere")
    assert lifecycle.reopen(project.store, "one", []).recipe.export.output.folder == "/elsewhere"


def test_resume_takes_the_newest_unfinished_run_that_has_a_recipe(project):
    old, new, done = (project.open(id=id).run for id in ("old", "new", "done"))
    project.store.open("tiny", "a hand-written loop")
    record_outcome(done, RunOutcome("finished"))
    for run in (new, old):
        assert lifecycle.run_to_resume(project.store, None).run_id == run.run_id
        record_outcome(run, RunOutcome("finished"))
    with pytest.raises(UsageError, match="no unfinished run"):
        lifecycle.run_to_resume(project.store, None)
    with pytest.raises(UsageError, match="has no stored recipe"):
        lifecycle.reopen(project.store, "a hand-written loop", [])


@pytest.mark.parametrize("content", [b"", b"name: [", b"\xff\xfe\x00", b"- a list"])
def test_damaged_stored_recipe_is_named_and_mended_by_the_first_command(project, content):
    project.open().run.files.put("recipe.yaml", content)
    with pytest.raises(Damaged, match="run the command that started it again"):
        lifecycle.reopen(project.store, "one", [])
    project.open()
    assert lifecycle.reopen(project.store, "one", []).recipe.name == "tiny"


def test_first_stored_value_stands_and_its_damage_is_found(project):
    context = project.open()
    assert context.store_once("prepared", lambda: {"a": 1}) == {"a": 1}
    assert context.store_once("prepared", pytest.fail) == {"a": 1}
    assert list(verify_stored(context.run)) == []
    (path,) = context.run.files.list("prepared")
    context.run.files.put(path, b'{"a": 2}')
    with pytest.raises(Damaged, match="does not match its digest"):
        context.stored("prepared")
    assert list(verify_stored(context.run)) == [f"{path} does not match its digest"]


def test_prepare_is_seeded_and_must_return_json(project):
    project.write("mine.py", "from random import random\ndef bad(): return {1}")
    contexts = [project.open("data.prepare.target=mine:random", id=id) for id in "ab"]
    for context in contexts:
        lifecycle.prepare_data(context)
    assert contexts[0].stored("prepared") == contexts[1].stored("prepared")
    with pytest.raises(RecipeError, match="must return JSON data"):
        lifecycle.prepare_data(project.open("data.prepare.target=mine:bad"))


def test_parameters_show_the_recipe_without_passwords(project, monkeypatch):
    monkeypatch.setenv("PW", "hunter2")
    hook = "train.hooks=[{target: a:b, args: {url: 'https://me:${PW}@example.invalid/x'}}]"
    shown = provenance.parameters(load(project.recipe, [hook]))
    assert (shown["train.optimizer.args.lr"], shown["seed"]) == ("0.02", "0")
    assert "example.invalid" in shown["train.hooks.0.args.url"] and "hunter2" not in str(shown)


def test_tags_name_the_commit_and_whether_it_was_changed(project):
    def git(*arguments):
        identity = "-c", "user.name=a", "-c", "user.email=a@example.invalid"
        return subprocess.check_output(["git", *identity, *arguments], cwd=project.folder)

    git("init", "-q")
    git("add", ".")
    git("commit", "-qm", "first", "--no-gpg-sign")
    assert provenance.tags(project.folder)["mlflow.source.git.dirty"] == "false"
    project.write("recipe.yaml", project.recipe.read_text() + "seed: 1\n")
    tags = project.open().run.info().tags
    assert tags["mlflow.source.git.commit"] == git("rev-parse", "HEAD").decode().strip()
    assert tags["mlflow.source.git.dirty"] == "true" and "version.torch" in tags

"""Which of the user's code a run's processes import. `data.prepare` stands for any of them."""

import shutil

import pytest

from tests.harness.project import assert_same_state, train_to_the_end
from trainrelay import errors
from trainrelay.checkpoint.protocol.history import read_history
from trainrelay.process.job import Job
from trainrelay.process.launch import run_job
from trainrelay.runs import jobs, lifecycle
from trainrelay.runs.context import verify_stored
from trainrelay.store.status import RunOutcome, record_outcome

PREPARE = "data.prepare.target=pack.main:answer"
MAIN = "def answer():\n    from .late import TEXT\n    return TEXT"


@pytest.fixture
def run(project):
    project.write("pack/__init__.py", "")
    project.write("pack/main.py", MAIN)
    project.write("pack/late.py", "TEXT = 'stored'")
    project.write("unrelated.py", "")
    return project.open(PREPARE).run


def answer(context):
    return run_job(Job(jobs.prepare, context), what="data.prepare")[0]


def resumed(project, *overrides, **options):
    context = lifecycle.reopen(project.store, "one", overrides, **options)
    lifecycle.adopt_recipe_and_code(context)
    return context


def test_only_imported_files_are_stored(run):
    names = ["pack/__init__.py", "pack/late.py", "pack/main.py", "tiny.py"]
    assert run.files.list("code") == [f"code/{name}" for name in names]


WAYS_TO_IMPORT = {
    "at the top": ("late.py", "import late\ndef get(): return late"),
    "in a function": ("late.py", "def get():\n    import late\n    return late"),
    "by a computed name": ("late.py", "def get(): return importlib.import_module('la' + 'te')"),
    "without __init__": ("a/b/late.py", "def get():\n    from a.b import late\n    return late"),
    "from a subfolder": (
        "src/late.py",
        "def get():\n    sys.path.append(str(Path(__file__).with_name('src')))\n"
        "    import late\n    return late",
    ),
    "from outside": (
        "../common/late.py",
        "sys.path.insert(0, '../common')\nimport late\ndef get(): return late",
    ),
    "by its path": (
        "late.py",
        "def get():\n    spec = importlib.util.spec_from_file_location('x', 'late.py')\n"
        "    spec.loader.exec_module(late := importlib.util.module_from_spec(spec))\n"
        "    return late",
    ),
}


@pytest.mark.parametrize(("name", "importing"), WAYS_TO_IMPORT.values(), ids=WAYS_TO_IMPORT)
def test_file_that_is_edited_or_deleted_is_imported_as_it_first_was(project, name, importing):
    head = "import importlib.util, inspect, sys\nfrom pathlib import Path\n"
    tail = "\ndef answer():\n    text = get().text\n    return text(), inspect.getsource(text)"
    project.write("main.py", head + importing + tail)
    late = project.write(name, first := "def text(): return 'first'\n")
    context = project.open("data.prepare.target=main:answer")
    assert answer(context) == ["first", first]
    late.write_text("def text(): return 'edited'\n")
    assert answer(context) == ["first", first]
    for folder in ("a", "src", "../common"):
        shutil.rmtree(project.folder / folder, ignore_errors=True)
    late.unlink(missing_ok=True)
    assert answer(lifecycle.reopen_as_stored(project.store, "one")) == ["first", first]


def test_file_is_pinned_before_its_first_import_and_keeps_its_place(project):
    project.write("main.py", "def answer():\n    import late\n    return late.TEXT, late.__file__")
    late = project.write("late.py", "TEXT = 'first'")
    context = project.open("data.prepare.target=main:answer")
    late.write_text("TEXT = 'edited'")
    assert answer(context) == ["first", str(late)]


def test_spawned_process_imports_the_stored_code_too(project):
    spawning = """
        import multiprocessing
        def text(): return 'first'
        def answer():
            with multiprocessing.get_context('spawn').Pool(1) as pool:
                return pool.apply(text)
    """
    project.write("main.py", spawning)
    context = project.open("data.prepare.target=main:answer")
    project.write("main.py", spawning.replace("first", "edited"))
    assert answer(context) == "first"


def test_libraries_inside_the_folder_are_not_stored(project):
    for folder, name in [(".cache", "one"), ("env/site-packages", "two"), ("vendor", "three")]:
        project.write(f"{folder}/{name}.py", "")
    project.write("vendor/three-1.0.dist-info/METADATA", "")
    paths = "import sys\nsys.path += ['.cache', 'env/site-packages', 'vendor']\n"
    project.write("main.py", paths + "import one, two, three\ndef answer(): pass")
    run = project.open("data.prepare.target=main:answer").run
    assert run.files.list("code") == ["code/main.py", "code/tiny.py"]


def test_machine_that_lacks_the_code_runs_the_stored_copy(project, run):
    shutil.rmtree(project.folder)
    assert answer(resumed(project)) == "stored"


@pytest.mark.parametrize(
    ("error", "text"),
    [
        (None, "stored"),
        (errors.Killed(), "stored"),
        (errors.Interrupted(15), "stored"),
        (errors.Outage(), "stored"),
        (errors.CodeError(), "edited"),
        (errors.Refused(), "edited"),
        (errors.Diverged(), "edited"),
    ],
    ids=lambda each: each if isinstance(each, str) else type(each).__name__,
)
def test_resume_takes_new_code_only_if_that_may_mend_the_run(project, run, caplog, error, text):
    record_outcome(run, RunOutcome.of(error))
    project.write("pack/late.py", "TEXT = 'edited'")
    assert answer(project.open(PREPARE)) == text
    assert ("--new-code" in caplog.text) == (text == "stored")
    assert run.files.get("code/pack/late.py") == b"TEXT = 'stored'"


def test_new_code_is_stored_beside_the_old_and_is_then_kept(project, run):
    project.write("pack/late.py", "TEXT = 'second'")
    (project.folder / "tiny.py").unlink()
    assert answer(resumed(project, new_code=True)) == "second"
    project.write("pack/late.py", "TEXT = 'third'")
    assert answer(resumed(project)) == "second"
    stored = [run.files.get(f"{folder}/pack/late.py") for folder in ("code", "code-2", "code-3")]
    assert stored == [b"TEXT = 'stored'", b"TEXT = 'second'", None]


def test_new_code_may_turn_a_package_into_a_module(project):
    project.write("main/__init__.py", "def answer(): return 'package'")
    project.open("data.prepare.target=main:answer")
    shutil.rmtree(project.folder / "main")
    project.write("main.py", "def answer(): return 'module'")
    assert answer(resumed(project, new_code=True)) == "module"


def test_folder_that_has_moved_is_found_from_within(project, run, monkeypatch):
    project.write("pack/late.py", "TEXT = 'moved'")
    monkeypatch.chdir(project.folder.rename(project.root / "moved"))
    assert answer(resumed(project, new_code=True)) == "moved"


def test_half_edited_file_stops_only_new_runs(project, run):
    project.write("pack/main.py", "def answer(:")
    assert answer(project.open(PREPARE)) == "stored"
    with pytest.raises(errors.RecipeError, match=r"main\.py:1"):
        project.open(PREPARE, id="two")


def test_override_may_name_a_new_file_or_a_new_function(project, run):
    project.write("pack/late.py", "TEXT = 'edited'")
    project.write("wrap.py", "def same(model): return model")
    before = resumed(project).code_digest
    context = resumed(project, "export.prepare.target=wrap:same")
    assert (answer(context), context.code_digest) == ("stored", before)
    project.write("pack/main.py", MAIN + "\ndef same(model): return model")
    assert answer(resumed(project, "export.prepare.target=pack.main:same")) == "edited"


def test_scoring_uses_the_stored_code_however_the_run_ended(project, run):
    record_outcome(run, RunOutcome.of(errors.Refused()))
    project.write("pack/late.py", "TEXT = 'edited'")
    assert answer(lifecycle.reopen_as_stored(project.store, "one")) == "stored"


def test_run_of_the_last_release_keeps_its_stored_code(project, run):
    shutil.rmtree(run.files.local("code-manifests"))
    for record in (project.store.root / run.run_id / "records").glob("code.*"):
        record.unlink()
    project.write("pack/late.py", "TEXT = 'edited'")
    assert answer(resumed(project)) == "stored"
    assert not run.files.list("code-2")


def test_damaged_copy_is_found_and_is_mended_from_the_folder(project, run):
    run.files.put("code/pack/late.py", b"TEXT = 'rotten'")
    assert list(verify_stored(run)) == ["code/pack/late.py does not match its digest"]
    project.write("pack/late.py", "TEXT = 'edited'")
    with pytest.raises(errors.Damaged, match="--new-code"):
        resumed(project)
    project.write("pack/late.py", "TEXT = 'stored'")
    assert answer(resumed(project)) == "stored" and list(verify_stored(run)) == []


EDITOR = """
    import os
    from pathlib import Path

    class EditAndDie:
        def after_step(self, training):
            text = Path("tiny.py").read_text()
            if training.step == 12 and "ReLU" in text:
                Path("tiny.py").write_text(text.replace("ReLU", "Tanh"))
                os.kill(os.getpid(), 9)
"""


def test_edit_during_a_run_reaches_only_an_explicit_export(project):
    import onnx

    def operators(report):
        return {node.op_type for node in onnx.load(report["exports"][0]["path"]).graph.node}

    project.use_mlflow()
    project.write("editor.py", EDITOR)
    undisturbed = train_to_the_end(project.open(id="undisturbed")).run
    report = project.flow("train.hooks=[{target: 'editor:EditAndDie'}]")
    assert len(report["attempts"]) == 2 and "Relu" in operators(report)
    assert_same_state(run := project.run(), undisturbed)

    assert "Tanh" in operators(project.flows.export("one"))
    assert b"ReLU" in run.files.get("code/tiny.py") and b"Tanh" in run.files.get("code-2/tiny.py")
    best = read_history(run).choose("best")
    assert not resumed(project).code_changed_since(best)
    assert resumed(project, new_code=True).code_changed_since(best)


def test_file_that_prepare_generates_is_not_taken_from_the_night_before(project):
    generating = """
        from pathlib import Path
        def answer():
            if not Path('done').exists():
                Path('labels.py').write_text("TEXT = 'tonight'")
                Path('done').touch()
            import labels
            return labels.TEXT
    """
    project.write("main.py", generating)
    labels = project.write("labels.py", "TEXT = 'last night'")
    lifecycle.prepare_data(context := project.open("data.prepare.target=main:answer"))
    labels.write_text("TEXT = 'edited'")
    assert context.stored("prepared") == answer(context) == answer(resumed(project)) == "tonight"

import shutil

import pytest

from trainrelay.errors import TrainrelayError
from trainrelay.runs import opening
from trainrelay.runs.report import describe

PREPARE = "data.prepare.target=pack.main:answer"


@pytest.fixture
def run(project, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(project.root / "cache"))
    project.write("pack/__init__.py", "")
    project.write("pack/main.py", "def answer():\n    from .late import TEXT\n    return TEXT")
    project.write("pack/late.py", "TEXT = 'stored'")
    project.write("unrelated.py", "")
    return project.open(PREPARE).run


def answer(project):
    context = opening.reopen(project.store, "one", [])
    opening.prepare_data(context)
    return context.stored("prepared")


def test_only_imported_files_are_stored(run):
    names = ["pack/__init__.py", "pack/late.py", "pack/main.py", "tiny.py"]
    assert run.files.list("code") == [f"code/{name}" for name in names]


def test_machine_that_lacks_the_code_runs_the_stored_copy(project, run):
    shutil.rmtree(project.folder)
    assert answer(project) == "stored"


def test_local_copy_wins(project, run):
    project.write("pack/late.py", "TEXT = 'local'")
    (project.folder / "tiny.py").unlink()
    assert answer(project) == "local"


def test_folder_that_has_moved_is_found_from_within(project, run, monkeypatch):
    project.write("pack/late.py", "TEXT = 'moved'")
    monkeypatch.chdir(project.folder.rename(project.root / "moved"))
    assert answer(project) == "moved"


def test_cache_is_needed_only_for_code_that_is_lacking(project, run):
    (project.root / "cache").write_text("not a folder")
    assert answer(project) == "stored"
    shutil.rmtree(project.folder)
    with pytest.raises(TrainrelayError, match="set XDG_CACHE_HOME"):
        answer(project)


def test_describing_a_run_fetches_no_code(project, run):
    shutil.rmtree(project.folder)
    assert describe(run)["id"] == "one" and not (project.root / "cache").exists()

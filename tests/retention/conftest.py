import shutil
import sqlite3
from contextlib import closing

import pytest

from tests.retention.shelf import Shelf


@pytest.fixture
def shelf(project):
    return Shelf(project.use_mlflow(), "it's nightly é")


@pytest.fixture
def snapshot(project):
    """Called once, it saves the home. What it returns puts the home back as it was."""

    def copy_database(source, target):
        with closing(sqlite3.connect(source)) as one, closing(sqlite3.connect(target)) as other:
            one.backup(other)

    def save():
        home, saved = project.home, project.root / "saved"
        shutil.copytree(home / "artifacts", saved)
        copy_database(home / "mlflow.db", project.root / "saved.db")

        def restore():
            shutil.rmtree(home / "artifacts")
            shutil.copytree(saved, home / "artifacts")
            copy_database(project.root / "saved.db", home / "mlflow.db")

        return restore

    return save

"""Each run is exported once. A test registers the runs that it needs under a model of its own.

The tests that need exports are in the xdist group "registry", so that one worker builds them.
"""

import itertools
import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
from mlflow import MlflowClient

from tests.harness.project import Project
from tests.registry.jobs import RUN_JOB, traced
from trainrelay.export import launch as exporting
from trainrelay.process.job import Job
from trainrelay.process.launch import run_job
from trainrelay.registry import launch
from trainrelay.registry.alias import Alias
from trainrelay.registry.request import RunPromotion, VersionPromotion
from trainrelay.store.mlflow.client import Connection
from trainrelay.store.mlflow.registered_model import RegisteredModel

RECIPE = """\
name: points
model: {target: user_code:Linear}
data:
  train: {target: user_code:Points, args: {name: train}}
  val: {target: user_code:Points, args: {name: val}}
  batch_size: 16
objective: {target: user_code:SameMetrics}
warm_start: {from: weights.safetensors}
promote: {alias: champion}
"""
# The share of its weight that each run gives to the values that have nothing to do with the label.
ERRORS = {"poor": 0.8, "fair": 0.4, "best": 0.0, "renamed": 0.0, "masked": 0.0, "blind": 0.0}
OVERRIDES = {
    "renamed": ["export.classes=[a, c, b]"],
    "masked": [
        "model.target=user_code:Masked",
        "data.train={target: 'user_code:MaskedPoints', args: {name: train}}",
        "data.val={target: 'user_code:MaskedPoints', args: {name: val}}",
        "export.formats=[onnx, torchscript]",
    ],
    "blind": ["data.val=null"],
}
_numbers = itertools.count()


def weight_of(run):
    return torch.cat([(1 - ERRORS[run]) * torch.eye(3), ERRORS[run] * torch.eye(3)], 1)


def export(context):
    """By tracing, which is several times faster than the default exporter and as good here."""
    [checkpoint] = exporting.chosen_checkpoints(context)
    formats = context.recipe.export.formats
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(RUN_JOB, lambda job, **how: run_job(Job(traced, job), **how))
        return [exporting.export(context, checkpoint, each)[0] for each in formats]


def register(context, exports):
    """In this process, since it runs no code of the user's. test_register.py covers the child."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(RUN_JOB, lambda job, **_: job.run())
        return launch.register(context, exports)


class Registry:
    def __init__(self, project, exports):
        self.project, self.exports = project, exports
        self.name = f"it's model {next(_numbers)} é"
        self.model = RegisteredModel(Connection.from_environment(), self.name)
        self.client = MlflowClient(self.model.connection.uri)
        self.weight_of = weight_of

    def open(self, run, *overrides):
        weights = self.project.folder / f"{run}.safetensors"
        safetensors.torch.save_file({"weight": weight_of(run)}, weights)
        own = [f"warm_start.from={weights.name}", f"data.val.args.name={run}"]
        own += [*OVERRIDES.get(run, ()), f"promote.model={json.dumps(self.name)}", *overrides]
        if run in self.exports:
            return self.project.open(*own, id=run)
        context = self.project.train(*own, id=run)
        self.exports[run] = export(context)
        return context

    def register(self, run, *overrides):
        context = self.open(run, *overrides)
        return context, register(context, self.exports[run])

    def ship(self, run, *overrides):
        return launch.promote(RunPromotion(*self.register(run, *overrides)))

    def promote(self, version, alias=None, force=False):
        return launch.promote(VersionPromotion(self.name, version, alias, force))

    def night(self, id, weights, *overrides):
        """A run that is exported anew, for a test that changes its settings or its data."""
        file = self.project.folder / f"{weights}.safetensors"
        safetensors.torch.save_file({"weight": weight_of(weights)}, file)
        own = f"warm_start.from={file.name}", f"promote.model={json.dumps(self.name)}"
        context = self.project.train(*own, *overrides, id=f"{self.name} {id}")
        return launch.promote(RunPromotion(context, register(context, export(context))))

    def foreign(self):
        """A version that another tool registered."""
        if not self.client.search_registered_models(f'name = "{self.name}"'):
            self.client.create_registered_model(self.name)
        source = (self.project.root / "elsewhere").as_uri()
        return int(self.client.create_model_version(self.name, source).version)

    def champion(self, alias="champion"):
        return self.model.aliased(alias)

    def moves(self):
        return Alias(self.model, "champion").state().moves

    def versions(self):
        found = self.client.search_model_versions(f'name = "{self.name}"')
        return sorted(int(each.version) for each in found)

    def outcome(self, version, alias="champion"):
        return self.model.tags(version).get(f"trainrelay.outcome.{alias}")

    def decision(self, version, alias="champion"):
        return json.loads(self.model.tags(version)[f"trainrelay.decision.{alias}"])

    def folder(self, version):
        return self.model.files(version).root


@pytest.fixture(scope="session")
def exported_runs(tmp_path_factory, request):
    project = Project(tmp_path_factory.mktemp("registry"), request.getfixturevalue)
    project.write("recipe.yaml", RECIPE)
    shutil.copy(Path(__file__).with_name("user_code.py"), project.folder)
    return project, {}


@pytest.fixture
def registry(exported_runs, monkeypatch):
    project, exports = exported_runs
    monkeypatch.setenv("TRAINRELAY_HOME", str(project.home))
    monkeypatch.chdir(project.root)
    project.use_mlflow()
    yield Registry(project, exports)
    # Models share a run's files, and some tests damage them.
    for folder in list(project.home.rglob("versions")):
        shutil.rmtree(folder)

import gc
import json
from types import SimpleNamespace

import pytest
import torch

from tests.export.conftest import Shipped, recorder_for
from tests.harness.language import CHATML, tiny_model
from trainrelay.export.export_model import ExportSource, export_model
from trainrelay.recipe.code.builder import Builder
from trainrelay.recipe.load import load

PARTS, ZOO = "tests.export.generation.parts", "trainrelay.model_zoo.processors"
GENERATION = f"{ZOO}.generation"


@pytest.fixture(scope="module")
def language_recipe(tmp_path_factory):
    """The builder of a recipe on a tiny model, or on the one in the folder `base`."""

    def language_recipe(
        family="llama", *overrides, lora=False, base=None, module=GENERATION, **config
    ):
        folder = tmp_path_factory.mktemp(family)
        base = str(base or tiny_model(folder / "base", family, CHATML, **config))
        data = {"target": f"{PARTS}:Chats", "args": {"processor": "$processor"}}
        files = {"target": f"{ZOO}.generation_files:save_generation_files", "args": {"name": base}}
        recipe = {
            "name": "case",
            "model": {"target": f"{PARTS}:model", "args": {"folder": base, "lora": lora}},
            "data": {
                "train": data,
                "val": data,
                "batch_size": 4,
                "collate": {"ref": f"{PARTS}:pad"},
            },
            "objective": {"target": f"{PARTS}:NextToken"},
            "train": {"epochs": 1},
            "processor": {"target": f"{module}:TextGenerator", "files": [files]},
            "export": {"provider": "cpu", "generation": True},
        }
        (folder / "recipe.yaml").write_text(json.dumps(recipe))
        loaded = load(folder / "recipe.yaml", overrides)
        return Builder(loaded, loaded.stages[0])

    tf32 = torch.backends.cudnn.allow_tf32
    gc.freeze()
    yield language_recipe
    gc.unfreeze()
    torch.backends.mha.set_fastpath_enabled(True)
    torch.backends.cudnn.allow_tf32 = tf32


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    def export(builder, change=lambda weights: weights):
        """`change` alters the weights between training and the export."""
        torch.manual_seed(7)
        trained, folder = builder.build("model").eval(), tmp_path_factory.mktemp("export")
        evidence = recorder_for(builder, trained).record(trained)
        checkpoint = SimpleNamespace(step=5, sha256="f" * 64, metrics={})
        source = ExportSource("a-run", checkpoint, change(trained.state_dict()), evidence)
        report = export_model(builder, source, "onnx", folder, {})
        return Shipped(builder, trained, json.loads(json.dumps(report, allow_nan=False)), folder)

    return export

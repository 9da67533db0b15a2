"""MODEL, which names a ready recipe's base model."""

import json

import pytest
import timm
import torch
import transformers
from safetensors.torch import load_file, save_file

from trainrelay.errors import RecipeError
from trainrelay.recipe.code.builder import Builder
from trainrelay.recipe.identity import identity
from trainrelay.recipe.load import load
from trainrelay.warm_start.load import load_into
from trainrelay.warm_start.sources import file

DISTILBERT = "distilbert/distilbert-base-uncased"


@pytest.fixture(autouse=True)
def environment(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DATA", "data")
    monkeypatch.delenv("MODEL", raising=False)


@pytest.mark.parametrize(
    ("recipe", "name", "source"),
    [
        ("image_classifier", "resnet18.a1_in1k", "timm/resnet18.a1_in1k"),
        ("segmentation", "resnet18.a1_in1k", "timm/resnet18.a1_in1k"),
        ("detection", "resnet50", "timm/resnet50.a1_in1k"),
        ("linear_probe", "facebook/dinov2-small", "facebook/dinov2-small"),
        ("text_classifier", DISTILBERT, DISTILBERT),
    ],
)
def test_defaults_are_the_settings_that_stored_runs_have(recipe, name, source):
    settings = identity(load(recipe), expanded=True)
    assert settings["warm_start.from"] == f'"hf://{source}"'
    assert (settings.get("model.args.name") or settings["model.args.backbone"]) == f'"{name}"'


@pytest.mark.parametrize("name", ["resnet34.a1_in1k", "timm/resnet34.a1_in1k"])
@pytest.mark.parametrize("recipe", ["image_classifier", "detection"])
def test_timm_model_needs_no_owner(monkeypatch, recipe, name):
    monkeypatch.setenv("MODEL", name)
    loaded = load(recipe)
    assert loaded.recipe.warm_start.source == "hf://timm/resnet34.a1_in1k"
    with torch.device("meta"):
        assert any(".layer3.5." in key for key in built(loaded).state_dict())


def test_folder_does_not_hide_an_architecture_of_its_name(monkeypatch, tmp_path):
    (tmp_path / "resnet18").mkdir()
    monkeypatch.setenv("MODEL", "resnet18")
    for recipe in ("image_classifier", "detection"):
        with torch.device("meta"):
            assert any(".layer4.1." in key for key in built(load(recipe)).state_dict())


def test_other_name_with_no_owner_is_refused(monkeypatch):
    monkeypatch.setenv("MODEL", "bert")
    with pytest.raises(RecipeError, match=r"warm_start\.from needs a Hub name such as owner/name"):
        load("text_classifier")


def built(loaded):
    return Builder(loaded, loaded.stages[0], {"num_classes": 3, "masks": False}).build("model")


def timm_folder(folder):
    folder.mkdir()
    model = timm.create_model("resnet18")
    config = {"architecture": "resnet18", "pretrained_cfg": model.pretrained_cfg}
    (folder / "config.json").write_text(json.dumps(config))
    save_file(model.state_dict(), folder / "model.safetensors")
    return "layer4.1.conv2.weight"


def bert_as_published(folder):
    sizes = {"hidden_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1, "vocab_size": 9}
    transformers.BertForMaskedLM(transformers.BertConfig(**sizes)).save_pretrained(folder)
    weights = {
        key.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): each.normal_()
        for key, each in load_file(folder / "model.safetensors").items()
    }
    save_file(weights, folder / "new.safetensors")
    (folder / "new.safetensors").replace(folder / "model.safetensors")
    return "bert.embeddings.LayerNorm.gamma"


def vit(folder):
    sizes = {"hidden_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1}
    transformers.ViTForImageClassification(transformers.ViTConfig(**sizes)).save_pretrained(folder)
    return "vit.encoder.layer.0.intermediate.dense.weight"


@pytest.mark.parametrize(
    ("recipe", "write"),
    [
        ("image_classifier", timm_folder),
        ("segmentation", timm_folder),
        ("detection", timm_folder),
        ("text_classifier", bert_as_published),
        ("linear_probe", vit),
    ],
)
def test_folder_gives_the_architecture_and_the_weights(monkeypatch, tmp_path, recipe, write):
    key = write(tmp_path / "base")
    monkeypatch.setenv("MODEL", "base")
    loaded = load(recipe)
    model, settings = built(loaded), loaded.recipe.warm_start
    load_into(model, file.load(settings, file.pin(settings)), settings)
    published = load_file(tmp_path / "base/model.safetensors")[key]
    assert any(torch.equal(each, published) for each in model.state_dict().values())

"""The recipes in configs/, through the engine."""

import io
import os
import shutil

import numpy as np
import onnxruntime
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

from tests.harness.commands import preload
from tests.harness.project import assert_same_state
from tests.model_zoo import samples
from trainrelay.artifact.model_artifact import ModelArtifact
from trainrelay.checkpoint.protocol.history import read_history
from trainrelay.checkpoint.restore import read_weights
from trainrelay.errors import DataError, Killed, RecipeError, TrainrelayError
from trainrelay.export import launch
from trainrelay.export.plots import read_plots
from trainrelay.runs import lifecycle
from trainrelay.runs.context import PREPARED
from trainrelay.runs.report import describe

# The save of step 4 waits for that of step 2, so one of them is committed by then.
KILL = "train.hooks=[{target: trainrelay.model_zoo.faults:KillOnce, args: {step: 5}}]"
SHORT = [
    "train.steps=5",
    "checkpoint.every={steps: 2}",
    "data.batch_size=4",
    "data.prepare.args.val_fraction=0.3",
    "train.device=cpu",
    "export.provider=cpu",
]


# One worker runs them all, so that only its fork server imports timm and transformers.
pytestmark = pytest.mark.xdist_group("zoo-recipes")


def preload_transformers(model):
    """Otherwise each of the many child processes would spend seconds on these imports."""
    modules = ("auto.modeling_auto", "auto.tokenization_auto", f"{model}.modeling_{model}")
    preload(*(f"transformers.models.{module}" for module in modules))


@pytest.fixture(autouse=True)
def relative_data(project, monkeypatch):
    monkeypatch.setenv("DATA", "data")
    monkeypatch.setenv("MODEL", "")  # A recipe's function sets it, and this undoes that.
    torch.manual_seed(0)


def sized(size):
    return [f"data.{split}.args.size={size}" for split in ("train", "val")]


def timm_weights(root, name):
    preload("timm", "scipy.cluster.hierarchy")
    save_file(timm.create_model(name).state_dict(), root / "start.safetensors")
    return "warm_start.from=start.safetensors"


def image_classifier(root):
    samples.class_folders(root / "data")
    return ["model.args.name=test_resnet", timm_weights(root, "test_resnet"), *sized(48)]


def linear_probe(root):
    samples.class_folders(root / "data")
    preload_transformers("dinov2")
    samples.tiny_dinov2(root / "hub")
    os.environ["MODEL"] = str(root / "hub")
    return sized(28)


def segmentation(root):
    samples.mask_folders(root / "data")
    model = "model.args={name: test_resnet, width: 8}"
    return [model, timm_weights(root, "test_resnet"), *sized(48)]


def detection(root):
    samples.coco_folder(root / "data")
    pool = "{target: 'torchvision.ops:MultiScaleRoIAlign', args: {%s}}" % (  # noqa: UP031
        "featmap_names: ['0', '1'], output_size: 2, sampling_ratio: 2"
    )
    return [
        "model.args.backbone=resnet18",
        timm_weights(root, "resnet18"),
        f"model.args={{box_roi_pool: {pool}, mask_roi_pool: {pool}}}",
        "model.args={rpn_post_nms_top_n_train: 16, rpn_post_nms_top_n_test: 8}",
        "model.args={box_batch_size_per_image: 8, box_detections_per_img: 4}",
        "train.freeze=[backbone.body]",
        *sized(64),
    ]


def text_classifier(root):
    samples.reviews(root / "data")
    preload_transformers("distilbert")
    samples.tiny_distilbert(root / "hub")
    os.environ["MODEL"] = "./hub"
    return ["data.collate.args.max_length=6"]


def ready(project, recipe):
    project.recipe = recipe.__name__
    return [*SHORT, *recipe(project.root)]


def killed_and_exported(project, recipe):
    """Asserts that a kill changes nothing and that the gate passes. Gives the export."""
    overrides = ready(project, recipe)
    calm = project.train(*overrides, "data.workers=0", id="calm")
    killed = project.train(*overrides, KILL, id="killed")
    first, second = describe(killed.run)["attempts"]
    assert first["resumed_from"] is None
    assert second["resumed_from"] in (2, 3, 4)
    assert_same_state(calm.run, killed.run)
    (best,) = launch.chosen_checkpoints(killed)
    export, report = launch.export(killed, best, "onnx")
    assert export.passed, report["refusals"]
    assert report["metrics"]["export"] == pytest.approx(best.metrics, abs=1e-3)
    return ModelArtifact.open(killed.run.files, export.folder)


def predicted(artifact, *rows):
    """Through the processor that was packaged, which the gate has proved."""
    processor = artifact.load_processor()

    def run(inputs):
        return list(served(artifact, *inputs).values())

    return processor.predict(run, [*map(processor.read, rows)], artifact.signature)


def photo(width, height):
    samples.photo(0, (width, height)).save(content := io.BytesIO(), "JPEG")
    return {"image": content.getvalue()}


def served(artifact, *inputs):
    session = onnxruntime.InferenceSession(
        artifact.verify()["model.onnx"], providers=["CPUExecutionProvider"]
    )
    feed = dict(zip((each.name for each in session.get_inputs()), inputs, strict=True))
    names = (each.name for each in session.get_outputs())
    return dict(zip(names, session.run(None, feed), strict=True))


def pixels(*shape):
    return np.random.default_rng(0).random(shape, np.float32)


def weights(run):
    return read_weights(run.files, read_history(run).choose("latest"))


@pytest.mark.slow
def test_image_classifier_survives_a_kill_and_exports(project):
    artifact = killed_and_exported(project, image_classifier)
    (logits,) = served(artifact, pixels(5, 3, 48, 48)).values()
    assert logits.shape == (5, 2)
    assert artifact.metadata["classes"] == ["blue", "red"]
    for found in predicted(artifact, photo(70, 30), photo(9, 200)):
        assert {each["label"] for each in found["top"]} == {"blue", "red"}
        assert found["score"] >= 0.5
    run = project.run("killed")
    assert describe(run)["metrics"].keys() == {"accuracy", "loss", "f1", "auroc"}
    assert ">blue<" in read_plots(run.files, artifact.metadata["step"])["confusion_matrix"]


@pytest.mark.slow
def test_linear_probe_survives_a_kill_and_exports_with_its_backbone_untouched(project):
    artifact = killed_and_exported(project, linear_probe)
    (logits,) = served(artifact, pixels(5, 3, 28, 28)).values()
    assert logits.shape == (5, 2)
    assert predicted(artifact, photo(70, 30))[0]["label"] in ("blue", "red")
    trained = weights(project.run("killed"))
    backbone = [value for key, value in trained.items() if key.startswith("backbone.")]
    published = load_file(project.root / "hub/model.safetensors").values()
    assert sorted(each.flatten().tolist() for each in backbone) == sorted(
        each.flatten().tolist() for each in published
    )


@pytest.mark.slow
def test_segmentation_survives_a_kill_and_exports(project):
    artifact = killed_and_exported(project, segmentation)
    (logits,) = served(artifact, pixels(5, 3, 48, 48)).values()
    assert logits.shape == (5, 3, 48, 48)
    found = predicted(artifact, photo(70, 30), photo(9, 200))
    assert [sum(each["mask"]["counts"]) for each in found] == [2100, 1800]
    assert found[0]["classes"] == ["0", "1", "2"]
    assert "miou" in describe(project.run("killed"))["metrics"]


@pytest.mark.slow
def test_detection_survives_a_kill_and_exports(project):
    artifact = killed_and_exported(project, detection)
    found = served(artifact, pixels(3, 30, 64))
    assert {name: each.shape for name, each in found.items()} == {
        "boxes": (4, 4),
        "labels": (4,),
        "scores": (4,),
        "masks": (4, 1, 4, 4),
    }
    assert artifact.metadata["classes"] == ["__background__", "blue", "red"]
    wide, tall = predicted(artifact, photo(700, 300), photo(90, 200))
    assert (wide["width"], tall["width"], len(wide["detections"])) == (700, 90, 4)
    for each in wide["detections"]:
        assert each["label"] in ("blue", "red")
        assert sum(each["mask"]["counts"]) == 700 * 300


def test_text_classifier_survives_a_kill_and_exports_for_any_length(project):
    artifact = killed_and_exported(project, text_classifier)
    tokenizer = Tokenizer.from_file(str(artifact.verify()["tokenizer.json"]))

    def logits(*texts):
        encoded = tokenizer.encode_batch(list(texts))
        ids, mask = [each.ids for each in encoded], [each.attention_mask for each in encoded]
        return served(artifact, np.array(ids), np.array(mask))["logits"]

    padded, _ = logits("dull", "very " * 40 + "fine")
    assert padded == pytest.approx(logits("dull")[0], abs=1e-6)
    assert artifact.metadata["classes"] == ["bad", "good"]
    # The processor cuts texts where this recipe's collate function does.
    cut, short = predicted(artifact, {"text": "very " * 40 + "fine"}, {"text": "very " * 4})
    assert cut["label"] == short["label"] == ["bad", "good"][logits("very " * 4).argmax()]
    assert cut["score"] == pytest.approx(short["score"], abs=1e-7)
    assert not any(
        "transformers" in each for each in artifact.metadata["processor"]["requirements"]
    )


def test_images_and_a_class_added_during_a_run_wait_for_the_next(project):
    overrides = [*ready(project, image_classifier), "data.workers=0"]
    calm = project.train(*overrides, id="calm")
    with pytest.raises(Killed):
        project.train(*overrides, KILL, "train.retries=0", id="killed")
    samples.class_folders(project.root / "data", range(20), ("amber", "blue", "red"))
    assert_same_state(calm.run, project.train(*overrides, KILL, id="killed").run)
    before, after = calm.stored(PREPARED), project.train(*overrides, id="next").stored(PREPARED)
    assert after["classes"] == ["amber", "blue", "red"]
    for split in ("train", "val"):
        assert {file for file, _ in before[split]} < {file for file, _ in after[split]}


def test_messy_folder_trains_as_the_clean_one(project, monkeypatch):
    overrides = [*ready(project, image_classifier), "data.workers=0"]
    clean = project.train(*overrides, id="clean")
    messy = shutil.copytree(project.root / "data", project.root / "2024")
    for number, path in enumerate(sorted(messy.glob("*/*.png"))):
        image = Image.open(path).convert("RGBA")
        path.unlink()
        (samples.save_sideways if number % 2 else samples.save)(image, path.with_suffix(".PNG"))
        path.with_name(f"._{path.name}").write_bytes(b"resource fork")
    (messy / "red/Thumbs.db").write_bytes(b"thumbnails")
    samples.class_folders(messy, classes=[".ipynb_checkpoints"])
    monkeypatch.setenv("DATA", "2024")
    torch.testing.assert_close(
        weights(project.train(*overrides, id="messy").run), weights(clean.run), rtol=0, atol=0
    )


def test_image_cut_short_after_prepare_is_named_with_no_traceback_from_a_worker(project):
    overrides = [*ready(project, image_classifier), "train.retries=0"]
    lifecycle.prepare_data(project.open(*overrides))
    path = project.root / "data/red/red3.png"
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(DataError, match=r"cannot read the image .*red3\.png") as raised:
        project.train(*overrides)
    assert "Traceback" not in str(raised.value)


@pytest.mark.parametrize(
    ("recipe", "library", "extra"),
    [
        ("image_classifier", "timm", "vision"),
        ("segmentation", "PIL", "vision"),
        ("detection", "pycocotools", "vision"),
        ("detection", "torchvision", "vision"),
        ("linear_probe", "transformers", "text"),
        ("text_classifier", "transformers", "text"),
    ],
)
def test_missing_extra_names_its_install_command_before_any_run(project, recipe, library, extra):
    # The first thing that the recipe imports makes the library unimportable. An earlier test may
    # have had the fork server import it, or a part of the zoo that has found it.
    project.write(
        "uninstall.py",
        f"""
        import sys
        imported = "{library}.", "trainrelay.model_zoo."
        for name in [name for name in sys.modules if (name + ".").startswith(imported)]:
            del sys.modules[name]
        sys.modules["{library}"] = None
        """,
    )
    project.recipe = project.write("recipe.yaml", f"extends: {recipe}")
    project.write("own.py", "import uninstall\nfrom torch.nn import Identity")
    with pytest.raises(RecipeError, match=rf'{library}\S* is not installed.*".\[{extra}\]"'):
        project.open("stages=[{model: {target: own:Identity}, name: first}, {name: second}]")
    assert not list(project.store.search())


def test_validation_images_that_are_read_otherwise_refuse_the_processor_before_training(project):
    mirrored = "data.val.args.augment={ref: 'PIL.ImageOps:mirror'}"
    context = project.open(*ready(project, image_classifier), mirrored)
    lifecycle.prepare_data(context)
    with pytest.raises(TrainrelayError, match=r"refused before training\s+in row 0, the input"):
        launch.try_export_settings(context)

"""Files that the real libraries wrote give the outputs that those libraries computed."""

import importlib.util
import json
import pickle
import sys

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from tests.warm_start.models import DetectronTwin, KerasTwin, Net, tree
from tests.warm_start.steps import FIXTURES, assert_same, expected, settings, start
from trainrelay.errors import DataError, RecipeError, UsageError
from trainrelay.warm_start.readers.dispatch import read

needs_tensorflow = pytest.mark.skipif(
    importlib.util.find_spec("tensorflow") is None,
    reason="only TensorFlow reads its checkpoints; install the tensorflow extra",
)


def assert_close(found, wanted):
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "file",
    [
        "lightning/model.ckpt",
        "fvcore/model.pth",
        "mmcv/model.pth",
        "mmengine/model.pth",
        "detectron2/model.pth",
    ],
)
def test_trainer_checkpoint_gives_the_trainers_outputs(file):
    model, recorded = Net(), expected(file.partition("/")[0])
    _, report = start(model, FIXTURES / file)
    assert_close(model.eval()(recorded["images"]), recorded["outputs"])
    assert report.unused == []


@pytest.mark.parametrize("file", ["caffe2.pkl", "zoo.pkl"])
def test_detectron_pickle_gives_detectron2s_outputs(file):
    model, recorded = DetectronTwin(), expected("detectron2")
    _, report = start(model, FIXTURES / "detectron2" / file)
    assert_close(model.eval()(recorded["images"]), recorded["detector"])
    assert report.unused == []


def test_caffe2_imagenet_blobs_keep_their_statistics(tmp_path):
    names = ["conv1_w", "res_conv1_bn_rm", "res_conv1_bn_riv", "res_conv1_bn_s", "pred_w"]
    blobs = {name: np.full(2, index + 2.0) for index, name in enumerate(names)}
    (tmp_path / "R-50.pkl").write_bytes(pickle.dumps(blobs))
    tensors = read(tmp_path / "R-50.pkl", settings()).tensors
    assert {key: tensor[0].item() for key, tensor in tensors.items()} == {
        "stem.conv1.weight": 2,
        "stem.conv1.norm.running_mean": 3,
        "stem.conv1.norm.running_var": 4,
        "stem.conv1.norm.weight": 5,
        "linear.weight": 6,
    }


@pytest.mark.parametrize(
    "file",
    [
        "keras2/model.h5",
        "keras3/model.h5",
        "keras3/model.weights.h5",
        "keras3/model.keras",
        pytest.param("keras2/ckpt", marks=needs_tensorflow),
        pytest.param("keras3/ckpt.index", marks=needs_tensorflow),
    ],
)
def test_keras_model_gives_keras_outputs(file):
    model, recorded = KerasTwin(), expected(file.partition("/")[0])
    _, report = start(model, FIXTURES / file)
    assert_close(model.eval()(recorded["images"], recorded["ids"]), recorded["outputs"])
    assert report.unused == []


def test_keras_attention_fills_linear_layers():
    names, recorded = ("query", "key", "value", "attention_output"), expected("keras3")
    model = tree(**{name: nn.Linear(4, 4) for name in names})
    start(model, FIXTURES / "keras3/attention.h5")
    heads = [model[name](recorded["tokens"]).view(2, 3, 2, 2).transpose(1, 2) for name in names[:3]]
    attended = nn.functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
    assert_close(model.attention_output(attended), recorded["attended"])


@needs_tensorflow
@pytest.mark.parametrize("prefix", ["v1", "v2"])
def test_tensorflow_checkpoint_gives_tensorflows_outputs(prefix):
    model = tree(conv=nn.Conv2d(3, 3, 3), fc=nn.Linear(3, 3, bias=False))
    recorded = expected("tensorflow")
    start(model, FIXTURES / "tensorflow" / prefix)
    assert_close(model.fc(model.conv(recorded["images"]).tanh().mean((2, 3))), recorded["outputs"])


@pytest.mark.parametrize(
    ("file", "module", "extra"),
    [("tensorflow/v2", "tensorflow", "tensorflow"), ("keras2/model.h5", "h5py", "keras")],
)
def test_missing_extra_is_named(monkeypatch, file, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(UsageError, match=rf"pip install .*\[{extra}\]"):
        start(Net(), FIXTURES / file)


@pytest.mark.parametrize("safe", [True, False])
def test_shards_written_by_the_hub_client_load(tmp_path, safe):
    from huggingface_hub import save_torch_model

    source, model = Net(), Net()
    save_torch_model(source, tmp_path, max_shard_size=440, safe_serialization=safe)
    assert len(list(tmp_path.glob("*-of-*"))) > 1
    start(model, tmp_path)
    assert_same(model, source)


def test_index_that_misplaces_a_tensor_is_refused(tmp_path):
    safetensors.torch.save_file({"a": torch.ones(1)}, tmp_path / "one.safetensors")
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"b": "one.safetensors"}}))
    with pytest.raises(DataError, match=r"places b in one\.safetensors, which lacks it"):
        read(index, settings())


def _with_numpy(protocol):
    def write(state, path):
        arrays = {key: np.array(value.numpy(), order="F") for key, value in state.items()}
        arrays["head.bias"] = arrays["head.bias"].astype(">f8")
        saved = {"model": arrays, "classes": np.array(["a"]), "objects": np.array([{}])}
        path.write_bytes(pickle.dumps(saved, protocol))

    return write


WRITERS = {
    "safetensors": safetensors.torch.save_file,
    "torch": torch.save,
    "old torch": lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False),
    "pickled tensors": lambda state, path: path.write_bytes(pickle.dumps({"model": state})),
    "numpy, protocol 2": _with_numpy(2),
    "numpy, protocol 5": _with_numpy(5),
    "unusual entry": lambda state, path: torch.save({"net": state, "loss": torch.ones(1)}, path),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_format_is_told_by_content(tmp_path, writer):
    source, model = Net(), Net()
    WRITERS[writer](source.state_dict(), tmp_path / "weights")
    start(model, tmp_path / "weights")
    assert_same(model, source)


@pytest.mark.parametrize("writer", WRITERS)
def test_file_that_was_cut_short_is_named(tmp_path, writer):
    path = tmp_path / "weights"
    WRITERS[writer](Net().state_dict(), path)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(DataError, match=r"(?s)cannot read .*weights.*damaged or cut short"):
        read(path, settings())


def test_python_2_pickle_loads(tmp_path):
    # Python 2 wrote names and an array's bytes alike, as strings with no encoding.
    def text(value):
        return b"U" + bytes([len(value)]) + value

    dtype = b"cnumpy\ndtype\n" + text(b"f4") + b"K\x00K\x01\x87R(K\x03" + text(b"<") + b"NNNtb"
    array = b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85" + text(b"b")
    state = b"(K\x01K\x02\x85" + dtype + b"\x89" + text(np.float32([1, -2]).tobytes()) + b"tb"
    (tmp_path / "old.pkl").write_bytes(
        b"\x80\x02}" + text(b"fc6_w") + array + b"\x87R" + state + b"s."
    )
    assert read(tmp_path / "old.pkl", settings()).tensors["box_head.fc1.weight"].tolist() == [1, -2]


def test_dinov2_teacher_with_chunked_blocks_loads(tmp_path):
    blocks = [nn.Linear(2, 2) for _ in range(3)]
    chunks = nn.ModuleList(
        [nn.ModuleList(blocks[:2]), nn.ModuleList([nn.Identity(), nn.Identity(), blocks[2]])]
    )
    teacher = tree(backbone=tree(blocks=chunks, norm=nn.LayerNorm(2)), dino_head=nn.Linear(2, 5))
    torch.save({"teacher": teacher.state_dict()}, tmp_path / "teacher_checkpoint.pth")
    model = tree(blocks=nn.ModuleList(nn.Linear(2, 2) for _ in range(3)), norm=nn.LayerNorm(2))
    modules = {"backbone.blocks.0": "blocks", "backbone.blocks.1": "blocks"}
    _, report = start(model, tmp_path / "teacher_checkpoint.pth", modules=modules)
    assert_same(model.blocks, nn.ModuleList(blocks))
    assert report.unused == ["dino_head.weight", "dino_head.bias"]


def test_entry_chooses_between_student_and_teacher(tmp_path):
    path, teacher, model = tmp_path / "dino.pth", Net(), Net()
    torch.save({"student": Net().state_dict(), "nets": {"teacher": teacher.state_dict()}}, path)
    with pytest.raises(RecipeError, match=r"(?s)student, nets\.teacher.*entry: student"):
        start(model, path)
    with pytest.raises(RecipeError, match=r"did you mean nets\.teacher"):
        start(model, path, entry="teacher")
    start(model, path, entry="nets.teacher")
    assert_same(model, teacher)


def test_entry_is_refused_for_a_format_without_entries():
    with pytest.raises(RecipeError, match="has no entries"):
        start(KerasTwin(), FIXTURES / "keras2/model.h5", entry="model")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"\n<!DOCTYPE html>", "is a web page"),
        (b"1,2,3", "no known format"),
        (pickle.dumps([1]), "holds a list"),
        (pickle.dumps({"epoch": 1}), "holds no tensors"),
    ],
)
def test_file_that_is_not_weights_says_what_it_is(tmp_path, content, cause):
    (tmp_path / "model.pt").write_bytes(content)
    with pytest.raises(DataError, match=cause):
        read(tmp_path / "model.pt", settings())

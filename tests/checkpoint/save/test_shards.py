"""Shards: their bytes, several at once, and read straight into a model."""

import hashlib
import subprocess
import sys
import threading
import time
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch
import xxhash
from torch import nn

from trainrelay import Checkpointer
from trainrelay.checkpoint import io_threads
from trainrelay.checkpoint.format import shard_file
from trainrelay.checkpoint.protocol.history import read_history
from trainrelay.checkpoint.restore import load_state, read_state
from trainrelay.checkpoint.save import snapshot
from trainrelay.checkpoint.save.staging import StagingBuffers
from trainrelay.errors import Damaged, Outage
from trainrelay.store.local_files import LocalFiles


@pytest.fixture
def many_shards(monkeypatch):
    monkeypatch.setattr(snapshot, "SHARD_BYTES", 64)
    monkeypatch.setattr(io_threads, "_BYTES_A_THREAD", 64)


def net():
    return nn.Sequential(nn.Conv2d(3, 4, 2), nn.BatchNorm2d(4), nn.Linear(9, 5))


def raw(tensor):
    return tensor.shape, tensor.dtype, tensor.flatten().view(torch.uint8).tolist()


def assert_same(one, other):
    torch.testing.assert_close(one.state_dict(), other.state_dict(), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_library_reads_our_shards_and_we_read_its():
    dtypes = {each for each in vars(torch).values() if isinstance(each, torch.dtype)}
    tensors = {"scalar": torch.tensor(1.5), "empty": torch.zeros(0, 3), 'é "q"': torch.ones(1)}
    for dtype in filter(shard_file.is_storable, dtypes):
        tensors[str(dtype)] = torch.randint(2, (3, dtype.itemsize), dtype=torch.uint8).view(dtype)
    assert {"torch.bfloat16", "torch.bool", "torch.float8_e5m2", "torch.int64"} < tensors.keys()

    by_library = safetensors.torch.load(b"".join(shard_file.encode(tensors, {"copy": "1"})))
    reader = shard_file.Reader(safetensors.torch.save(tensors))

    for key, tensor in tensors.items():
        reader.copy(key, by_us := torch.empty_like(tensor), [0] * tensor.ndim)
        assert raw(by_library[key]) == raw(by_us) == raw(tensor), key


def test_both_digests_are_the_files_and_an_unchanged_shard_is_spared_the_slow_one(
    start, run, monkeypatch
):
    training, model = start(), net()
    training.save(1, model=model)
    training.save(2, model=model)
    with monkeypatch.context() as patch:
        patch.setattr("trainrelay.checkpoint.protocol.attempt.hashlib", None)
        (shard,) = training.save(3, model=model).shards

    content = run.files.get(shard.path(1))
    assert shard.sha256 == hashlib.sha256(content).hexdigest()
    assert shard.xxh3 == xxhash.xxh3_128_hexdigest(content)


def test_shards_are_stored_and_read_four_at_once(start, run, many_shards, monkeypatch):
    training, model = start(), {"all": torch.arange(8 * 16.0)}
    together = threading.Barrier(4, timeout=30)
    for call in (LocalFiles.put, LocalFiles.get):

        def meet(files, path, *content, call=call):
            if path.endswith(".safetensors"):
                together.wait()
            return call(files, path, *content)

        monkeypatch.setattr(LocalFiles, call.__name__, meet)

    checkpoint = training.save(1, model=model)

    assert len(checkpoint.shards) == 8
    assert torch.equal(read_state(run.files, checkpoint)["model"]["all"], model["all"])


def test_one_shard_that_fails_commits_nothing_and_leaves_no_stray(start, many_shards, monkeypatch):
    training, put, calls = start(), LocalFiles.put, iter(range(1000))

    def third_fails(files, path, content):
        if next(calls) == 2:
            raise Outage("503")
        put(files, path, content)

    monkeypatch.setattr(LocalFiles, "put", third_fails)
    with pytest.raises(Outage):
        training.save(1, model=net())
    assert "trainrelay-shard" not in [each.name for each in threading.enumerate()]
    assert training.steps == []

    training.save(2, model=net())
    assert (training.steps, training.strays) == ([2], [])


def test_a_large_save_outlasts_the_end_of_its_script(run, tmp_path):
    script = f"""
import torch, trainrelay
objects = {{name: torch.nn.Linear(2048, 2048) for name in "ab"}}
checkpointer = trainrelay.Checkpointer("name", objects, id="id", folder={str(run.root.parent)!r})
checkpointer.save(checkpointer.restore() + 1)
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=tmp_path)
    assert [len(each.shards) for each in read_history(run).live] == [2]


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_weights_are_read_into_the_models_own_tensors(start, run, many_shards, layout):
    saved, model = net(), net().to(memory_format=layout)
    saved[1].running_var.uniform_()

    state = read_state(run.files, start().save(1, model=saved), into={"model": model})

    assert_same(model, saved)
    for key, tensor in model.state_dict().items():
        assert state["model"][key].data_ptr() == tensor.data_ptr()


@pytest.mark.parametrize("how", ["load_state_dict", "_load_from_state_dict", "hook"])
def test_a_module_that_loads_in_its_own_way_is_handed_a_copy(start, run, how):
    def resetting(module, *args, **kwargs):
        module.reset_parameters()
        return getattr(nn.Linear, how)(module, *args, **kwargs)

    saved, model = nn.Linear(3, 3), type("Own", (nn.Linear,), {how: resetting})(3, 3)
    if how == "hook":
        model.register_load_state_dict_pre_hook(lambda module, *_: module.reset_parameters())
    objects = {"model": model}

    load_state(objects, read_state(run.files, start().save(1, model=saved), into=objects), 1)

    assert_same(model, saved)


def test_a_fall_back_overwrites_what_was_read_of_the_damaged_one(start, run, harm, many_shards):
    training, older, model, untouched = start(), net(), net(), net()
    training.save(1, model=older)
    harm(training.save(2, model=net()).shard_paths[-1])
    untouched.load_state_dict(model.state_dict())
    checkpointer = Checkpointer("name", {"model": model}, id="id", folder=run.root.parent)

    with pytest.raises(Damaged):
        checkpointer.load("latest")
    assert_same(model, untouched)

    assert checkpointer.restore() == 1
    assert_same(model, older)


def test_a_large_state_is_expected_to_cost_more_before_its_first_save(start):
    manager, large = start().manager, nn.Linear(4096, 4096)

    def cost(model):
        manager.track({"model": model}, None, finite=[])
        return manager.save_cost

    costs = [cost(nn.LazyLinear(1)), cost(large)]
    frozen = cost(large.requires_grad_(False))
    assert costs[0] < frozen < costs[1]


def test_views_that_begin_at_one_address_are_tied_only_if_they_are_alike():
    whole = torch.arange(4.0).view(2, 2)
    views = {"whole": whole, "turned": whole.T, "row": whole[0], "bits": whole.view(torch.int32)}
    state = views | {f"{name} again": view.detach() for name, view in views.items()}
    taken = snapshot.take_snapshot(
        {"views": SimpleNamespace(state_dict=lambda: state)}, StagingBuffers()
    )
    assert len(taken.tensors) == len(views)
    for name, view in state.items():
        assert raw(taken.tensors[taken.state["views"][name]["$tensor"]]) == raw(view)


@pytest.mark.parametrize("count", [1, 3])
def test_a_threads_processor_time_includes_that_of_its_helpers(count):
    def work(_):
        until = time.thread_time() + 0.02
        while time.thread_time() < until:
            pass

    before = io_threads.processor_seconds()
    io_threads.in_threads(work, range(6), count)

    assert io_threads.processor_seconds() - before >= 6 * 0.02

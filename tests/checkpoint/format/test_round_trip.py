import enum
import json
import random
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.optim import lr_scheduler

from trainrelay.checkpoint.format import manifest, tagged_json
from trainrelay.checkpoint.protocol.history import read_history, read_manifest, verify_checkpoints
from trainrelay.checkpoint.restore import load_state, read_state, read_weights
from trainrelay.checkpoint.save import snapshot
from trainrelay.checkpoint.save.staging import StagingBuffers
from trainrelay.checkpoint.weights import write_weights
from trainrelay.errors import NewerFormat, StateError
from trainrelay.warm_start.readers.safetensors import SafetensorsReader

DTYPES = "bool uint8 int8 int16 uint16 int32 uint32 int64 uint64 float16 bfloat16 float32 float64"
DTYPES += " complex64 float8_e4m3fn float8_e5m2"


@pytest.fixture
def through(start, run):
    """The state of the objects, after a save and a read."""
    training, steps = start(), iter(range(1, 999))
    return lambda **objects: read_state(run.files, training.save(next(steps), **objects))


def bits(tensor):
    return tensor.dtype, tensor.shape, tensor.contiguous().flatten().view(torch.uint8).tolist()


def test_plain_state_keeps_its_types(through):
    state = {
        "keys": {1: "int", "1": "text", (1, 2): "tuple", None: 0, 1.5: 0, False: 0},
        "like a tag": [{"$tensor": "model/x"}, {"a": 1, "$float": "nan"}, {}, {"": 1}],
        "floats": [float("nan"), float("inf"), -float("inf"), -0.0, 0.1 + 0.2, 5e-324, 1.0],
        "others": (2**200, True, None, "é\x00\ud800", b"\xff", {3}, frozenset({(4,)}), ()),
        "maps": [Counter({10: 2}), OrderedDict(b=1, a=2), defaultdict(list, a=[1])],
        "queue": deque([1, (2,)], maxlen=5),
        "torch": [torch.Size([2, 3]), torch.bfloat16, torch.device("cuda:1")],
        "numpy": [np.float32(0.1), np.float64("nan"), np.int8(-3), np.bool_(True)],
        "arrays": [np.arange(6).reshape(2, 3).T[::-1], np.array(1.5, "f2"), np.zeros((0, 2))],
    }

    assert repr(through(model=state)["model"]) == repr(state)


def test_the_states_of_generators_come_back(through):
    python, legacy, modern = random.Random(1), np.random.RandomState(2), np.random.default_rng(3)
    generator = torch.Generator().manual_seed(4)

    def draw():
        return python.random(), legacy.rand(), modern.random(), torch.rand(1, generator=generator)

    states = python.getstate(), legacy.get_state(), modern.bit_generator.state
    saved = through(model=[*states, generator.get_state()])["model"]
    expected = draw()
    python.setstate(saved[0])
    legacy.set_state(saved[1])
    modern.bit_generator.state = saved[2]
    generator.set_state(saved[3])

    assert draw() == expected


@pytest.mark.parametrize(
    "value",
    [
        Path("a"),
        print,
        enum.IntEnum("Kind", "a").a,
        namedtuple("Pair", "a b")(1, 2),
        defaultdict(lambda: 0),
        np.array(["text"]),
        np.zeros(1, ">f4"),
        np.longdouble(1) if np.longdouble(1).itemsize > 8 else np.complex64(1),
        torch.eye(2).to_sparse(),
        torch.empty(1, device="meta"),
        torch.zeros(1, dtype=torch.complex128),
        nn.LazyLinear(1).weight,
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_would_not_come_back_is_refused_at_the_save_by_its_path(through, run, value):
    with pytest.raises(StateError, match="cannot save hook/inner/0"):
        through(hook={"inner": [value]})
    assert run.files.list("checkpoints") == []


@pytest.mark.parametrize("state", [{"$pickle": "gAQ="}, {"$dtype": "load"}])
def test_an_unknown_tag_is_refused(state):
    with pytest.raises(StateError, match="unknown tag"):
        tagged_json.decode(state, {}.get)


def test_tensors_of_every_dtype_and_shape_come_back_bit_for_bit(through):
    noise = torch.randint(256, (48,), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    state = {name: noise.clone().view(getattr(torch, name)) for name in DTYPES.split()}
    grid, spin = torch.arange(24.0).reshape(2, 3, 4), torch.tensor([1 + 2j])
    state |= {"bool": noise > 127, "scalar": torch.tensor(1.5), "empty": torch.zeros(0, 3)}
    state |= {"grid": grid, "turned": grid.permute(2, 0, 1), "part": grid[:, 1:, ::2]}
    state |= {"wide": grid[0, 0].expand(2, 4), "spin": spin, "mirror": spin.conj()}

    saved = through(model=state)["model"]

    assert {k: bits(v) for k, v in saved.items()} == {
        k: bits(v.resolve_conj()) for k, v in state.items()
    }


def test_tensors_whose_paths_read_alike_stay_apart(through):
    state = {"a/b": torch.tensor(1), "a": {"b": torch.tensor(2)}, 1: torch.tensor(3)}
    state["1"] = torch.tensor(4)

    assert through(model=state)["model"] == state


def test_tied_weights_are_stored_once_and_written_under_each_key(start, run, tmp_path):
    model = nn.Sequential(nn.Embedding(100, 64), nn.Linear(64, 100, bias=False))
    model[1].weight = model[0].weight
    checkpoint = start().save(1, model=model)

    assert write_weights(run.files, checkpoint, tmp_path / "out.safetensors") == 2

    assert checkpoint.bytes < 1.1 * model[0].weight.nbytes
    written = safetensors.torch.load_file(tmp_path / "out.safetensors")
    torch.testing.assert_close(written, dict(model.state_dict()), rtol=0, atol=0)


def test_a_versions_weights_hold_a_tied_tensor_once_and_read_back_whole(start, run, tmp_path):
    def build():
        return nn.Sequential(nn.Embedding(100, 64), nn.Linear(64, 100, bias=False), nn.ReLU())

    model, twin, file = build(), build(), tmp_path / "out.safetensors"
    for each in (model, twin):
        each[1].weight = each[0].weight
        each.register_buffer("equal", torch.zeros(2))
        each.register_buffer("but_not_tied", torch.zeros(2))

    assert write_weights(run.files, start().save(1, model=model), file, tied_once=True) == 3

    assert file.stat().st_size < 1.1 * model[0].weight.nbytes
    read = SafetensorsReader().read(file, None).tensors
    torch.testing.assert_close(read, dict(model.state_dict()), rtol=0, atol=0)
    safetensors.torch.load_model(twin, file)
    assert torch.equal(twin[1].weight, model[1].weight)


@pytest.mark.parametrize("fused", [False, True])
def test_channels_last_training_goes_on_exactly(start, run, tmp_path, fused):
    def build():
        model = nn.Conv2d(3, 5, 3).to(memory_format=torch.channels_last)
        return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), fused=fused)}

    def step(model, optimizer):
        optimizer.zero_grad()
        model(torch.arange(75.0).reshape(1, 3, 5, 5).sin()).square().sum().backward()
        optimizer.step()

    first, second = build(), build()
    step(**first)
    checkpoint = start().save(1, **first)
    load_state(second, read_state(run.files, checkpoint), 1)
    write_weights(run.files, checkpoint, tmp_path / "out.safetensors")
    written = safetensors.torch.load_file(tmp_path / "out.safetensors")
    assert torch.equal(written["weight"], first["model"].weight)
    step(**first)
    step(**second)

    weight = second["model"].weight
    assert torch.equal(weight, first["model"].weight)
    assert second["optimizer"].state[weight]["exp_avg"].stride() == weight.stride()


SCHEDULERS = {
    "Adadelta": lambda o: lr_scheduler.MultiStepLR(o, [2, 5]),
    "Adafactor": lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 2),
    "Adagrad": lambda o: lr_scheduler.LambdaLR(o, lambda step: 0.9**step),
    "AdamW": lambda o: lr_scheduler.OneCycleLR(o, 0.1, total_steps=9),
    "Adamax": lambda o: lr_scheduler.CyclicLR(o, 0.01, 0.1, 2),
    "ASGD": lambda o: lr_scheduler.ReduceLROnPlateau(o, patience=1),
    "LBFGS": lambda o: lr_scheduler.ChainedScheduler([lr_scheduler.StepLR(o, 2)]),
    "NAdam": lambda o: lr_scheduler.PolynomialLR(o, 8),
    "RAdam": lambda o: torch.optim.swa_utils.SWALR(o, 0.05),
    "RMSprop": lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o), lr_scheduler.CosineAnnealingLR(o, 5)], [4]
    ),
    "Rprop": lambda o: lr_scheduler.ExponentialLR(o, 0.9),
}


@pytest.mark.parametrize("name", SCHEDULERS)
def test_torchs_optimizers_and_schedulers_go_on_exactly(through, name):
    def build():
        model = nn.Linear(4, 3)
        optimizer = getattr(torch.optim, name)(model.parameters())
        return {"optimizer": optimizer, "scheduler": SCHEDULERS[name](optimizer), "model": model}

    def train(model, optimizer, scheduler):
        def loss():
            optimizer.zero_grad()
            (value := model(torch.eye(4)).sin().sum()).backward()
            return value

        for _ in range(3):
            optimizer.step(loss)
            scheduler.step(*[1.0] * isinstance(scheduler, lr_scheduler.ReduceLROnPlateau))
        return bits(model.weight.detach()), scheduler.get_last_lr()

    first, second = build(), build()
    train(**first)
    load_state(second, through(**first), 3)

    assert train(**second) == train(**first)


def test_a_module_is_told_the_version_of_its_state(through):
    state = through(model=nn.Sequential(nn.BatchNorm1d(2)))["model"]

    assert state._metadata["0"] == {"version": nn.BatchNorm1d._version}


def test_keys_are_the_models_own_under_a_wrapper(through):
    model = nn.Linear(1, 1)
    wrapped = nn.DataParallel(torch.compile(model, backend="eager"))

    state = through(model=wrapped)

    assert list(state["model"]) == ["weight", "bias"]
    load_state({"model": wrapped}, state, 1)


def test_shards_are_bounded_even_within_one_row_of_a_tensor(start, run, monkeypatch):
    monkeypatch.setattr(snapshot, "SHARD_BYTES", 100)
    shapes = [(7, 6), (2, 3, 40), (61,), (5,), (5,), (25,), ()]
    state = {str(number): torch.randn(shape) for number, shape in enumerate(shapes)}
    state["turned"] = torch.randn(9, 8).T

    checkpoint = start().save(1, model=state)

    for path in checkpoint.shard_paths:
        assert sum(t.nbytes for t in safetensors.torch.load(run.files.get(path)).values()) <= 100
    entry = read_manifest(run.files, checkpoint.position)["tensors"]["model/0"]
    assert (entry["shape"], [p["offset"] for p in entry["pieces"]]) == ([7, 6], [[0, 0], [4, 0]])
    torch.testing.assert_close(read_weights(run.files, checkpoint), state, rtol=0, atol=0)


def test_frozen_weights_are_sent_twice_and_then_never_again(start, run):
    model = nn.Sequential(nn.Linear(100, 100).requires_grad_(False), nn.Linear(100, 1))
    optimizer, training = torch.optim.Adam(model[1].parameters()), start()
    saved = []
    for step in range(1, 7):
        model(torch.ones(100)).backward()
        optimizer.step()
        saved.append(training.save(step, model=model, optimizer=optimizer))

    assert [each.group for each in saved[0].shards] == ["model:frozen", "model", "optimizer"]
    frozen = saved[0].shards[0].bytes
    assert [each.bytes - each.uploaded_bytes for each in saved] == [0, 0] + [frozen] * 4
    assert not set(saved[-1].shard_paths) & set(saved[-2].shard_paths)
    assert [each["damage"] for each in verify_checkpoints(run)] == [[], []]

    again = start().save(7, model=model, optimizer=optimizer)
    assert again.uploaded_bytes == again.bytes


def test_a_snapshot_is_a_copy_in_the_buffers_of_the_last(holder):
    objects = {"model": holder({"same": torch.zeros(3), "grows": torch.zeros(1)})}
    buffers = StagingBuffers()
    first = snapshot.take_snapshot(objects, buffers)
    objects["model"].state["same"] += 1
    assert not first.tensors["model/same"].any()
    objects["model"].state["grows"] = torch.ones(2)

    second = snapshot.take_snapshot(objects, buffers)

    assert second.tensors["model/same"] is first.tensors["model/same"]
    assert [each.tolist() for each in second.tensors.values()] == [[1, 1, 1], [1, 1]]


def test_every_flipped_bit_of_a_manifest_is_noticed(start, run):
    content = run.files.get(start().save(1).position.path)
    assert manifest.is_intact(content)

    for index in range(len(content) * 8):
        flipped = bytearray(content)
        flipped[index // 8] ^= 1 << index % 8
        assert not manifest.is_intact(bytes(flipped))


def test_a_manifest_is_strict_json_that_names_its_chain(start, run):
    start().save_all([1, 2])
    start().save(3)
    checkpoint = start().save(4, model={"worst": float("inf")})

    found = json.loads(run.files.get(checkpoint.position.path), parse_constant=pytest.fail)

    assert checkpoint.position.path == "checkpoints/attempt-0003/step-00000004.json"
    assert found["chain"] == [{"attempt": 2, "step": 3}, {"attempt": 1, "step": 2}]
    assert (found["format"], found["best"]) == (1, 2)


def test_a_newer_format_is_refused_by_name_and_is_no_damage(start, run, monkeypatch):
    training = start()
    training.save(1)
    with monkeypatch.context() as patch:
        patch.setattr(manifest, "FORMAT", 2)
        training.save(2)
    files = run.files.list("checkpoints")

    for read in (read_history, verify_checkpoints, lambda _: start()):
        with pytest.raises(NewerFormat, match=r"step-00000002.json is in checkpoint format 2.*up"):
            read(run)
    assert run.files.list("checkpoints") == files


def test_state_that_does_not_fit_is_an_error_that_names_the_object(through):
    state = through(model=nn.Linear(2, 2), hook={})
    hook = nn.Identity()

    with pytest.raises(StateError, match=r"(?s)model at step 1 does not fit.*size mismatch"):
        load_state({"model": nn.Linear(3, 2), "hook": hook}, state, 1)
    with pytest.raises(StateError, match="holds the state of model too"):
        load_state({"hook": hook}, state, 1)
    with pytest.raises(StateError, match="holds no state of ema"):
        load_state({"hook": hook, "ema": hook}, state, 1)

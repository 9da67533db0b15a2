"""The weights that are validated and stored for an export: EMA, schedule-free, hidden buffers."""

import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

from tests.harness.project import assert_same_state, state_of
from tests.harness.tiny import Points
from tests.training import shipping_code, user_code
from tests.training.support import PLAIN, assert_equal_tensors, assert_exact, key, shipping
from trainrelay.checkpoint import non_persistent
from trainrelay.checkpoint.protocol.history import read_history
from trainrelay.checkpoint.restore import read_evidence, read_weights
from trainrelay.checkpoint.weights import write_weights
from trainrelay.recipe.schema import EmaConfig
from trainrelay.reproducibility.copy_on_write import detach_cached_weights
from trainrelay.training.callbacks.ema import MovingAverage
from trainrelay.training.strategies.base import Strategy

SCHEDULE_FREE = key("train.optimizer", shipping("ScheduleFree", lr=0.3))


def shipped(run, which="latest"):
    checkpoint = read_history(run).choose(which)
    return checkpoint, read_weights(run.files, checkpoint)


def averaging(model, decay):
    detach_cached_weights(model)
    twin = Strategy(torch.device("cpu")).copy_model(model)
    return MovingAverage(model, twin, EmaConfig(decay=decay, warmup=False))


@pytest.mark.parametrize("kept", ["buffer", "replaced", "lazy"])
def test_a_non_persistent_buffer_that_training_changes_is_resumed(project, kept):
    run = assert_exact(project, key("model", shipping("Scaled", kept=kept)), at=[9])
    non_persistent.load(model := shipping_code.Scaled(kept), shipped(run)[1])
    assert model.scale > 3


def test_a_cache_is_restored_with_its_length_and_need_not_be_finite(project):
    assert_exact(project, key("model", shipping("Cached")), "train.ema=0.5", at=[7])


def test_a_state_of_the_last_release_leaves_non_persistent_buffers_alone():
    non_persistent.record_initial(model := shipping_code.Scaled())
    unchanged = non_persistent.state_dict_of(model)
    model.scale.fill_(3)
    non_persistent.load(model, model.state_dict())
    assert model.scale == 3
    non_persistent.load(model, unchanged)
    assert model.scale == 1


def test_recording_evidence_changes_nothing_that_trains(project):
    model = key("model", shipping("Restless"))
    often = project.train(model, "checkpoint.every.steps=1", id="often").run
    assert_same_state(often, project.train(model, "checkpoint.every.steps=99", id="seldom").run)
    assert all(read_evidence(often.files, each) for each in read_history(often).live)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("frozen", [False, True])
def test_the_average_of_16_bit_weights_moves(dtype, frozen):
    model = shipping_code.Half(dtype).requires_grad_(not frozen)
    model.head.weight.data.fill_(1)
    ema = averaging(model, 0.9999)
    model.head.weight.data.fill_(2)
    for count in range(1, 1001):
        ema.update(count)
    expected = torch.full_like(model.head.weight, 2 - 0.9999**1000)
    assert torch.equal(ema.average.head.weight, expected)
    assert ("head.bias" in ema.residuals.state_dict()) != frozen


def test_16_bit_weights_resume_with_their_average_and_their_optimizers_types(project):
    optimizer = key("train.optimizer", shipping("MasterSGD", lr=0.01))
    run = assert_exact(project, key("model", shipping("Half")), optimizer, "train.ema=0.9", at=[9])
    state = state_of(run)["optimizer"]["state"][0]
    assert state["master"][0].dtype == torch.float32
    assert (state["count"].item(), state["kind"]) == (1022, "plain")


def test_complex_weights_are_averaged():
    model = torch.nn.Linear(1, 1, dtype=torch.complex64)
    ema, start = averaging(model, 0.75), model.weight.detach().clone()
    model.weight.data += 4j
    ema.update(1)
    torch.testing.assert_close(ema.average.weight.detach(), start + 1j)


@pytest.mark.parametrize("kind", ["parametrized", "hook"])
def test_the_average_of_a_layer_with_spectral_norm_has_a_norm_of_one(kind):
    model = shipping_code.normed(kind)
    ema, optimizer = averaging(model, 0.95), torch.optim.Adam(model.parameters(), 0.1)
    for count in range(1, 61):
        optimizer.zero_grad()
        x = torch.randn(16, 6)
        (model(x) - x[:, :3]).square().mean().backward()
        optimizer.step()
        ema.update(count, exact=count == 60)
    for layer in ema.average:
        assert torch.linalg.matrix_norm(layer(torch.eye(6)), 2).item() == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize("kind", ["weight_norm", "pruned"])
def test_a_model_that_keeps_a_computed_weight_can_be_averaged(project, kind):
    run = project.train(key("model", shipping("normed", kind=kind)), "train.ema=0.5").run
    (checkpoint, weights), model, val = shipped(run), shipping_code.normed(kind), Points(30, 1)
    model.load_state_dict(weights)
    loss = cross_entropy(model(val.points), val.labels).item()
    assert checkpoint.metrics["loss"] == pytest.approx(loss, rel=1e-5)


def mean_points():
    """What schedule-free SGD ships after each step, from its definition."""
    model, mean, z, means = user_code.Plain(), {}, {}, []
    for name, parameter in model.named_parameters():
        mean[name], z[name] = parameter.detach().clone(), parameter.detach().clone()
    for count, (x, y) in enumerate([*DataLoader(Points(), batch_size=8)] * 3, 1):
        model.load_state_dict({name: mean[name].lerp(z[name], 0.1) for name in mean})
        model.zero_grad()
        cross_entropy(model(x), y).backward()
        for name, parameter in model.named_parameters():
            z[name] = z[name] - 0.3 * parameter.grad
            mean[name] = mean[name].lerp(z[name], 1 / count)
        means.append(dict(mean))
    return means


def test_a_schedule_free_optimizer_validates_and_ships_its_mean(project):
    run = assert_exact(project, *PLAIN, SCHEDULE_FREE, "export.checkpoints=[3, 7]", at=[9])
    means, model, val = mean_points(), user_code.Plain(), Points(30, 1)
    for step in (3, 7, 21):
        checkpoint, weights = shipped(run, step)
        torch.testing.assert_close(dict(weights), means[step - 1])
        model.load_state_dict(weights)
        loss = cross_entropy(model(val.points), val.labels).item()
        assert step == 3 or checkpoint.metrics["loss"] == pytest.approx(loss, rel=1e-5)


def test_the_ema_of_a_schedule_free_optimizer_averages_its_means(project):
    run = project.train(*PLAIN, SCHEDULE_FREE, "train.ema={decay: 0.5, warmup: false}").run
    average = user_code.Plain().state_dict()
    for mean in mean_points():
        average = {name: average[name].lerp(mean[name], 0.5) for name in mean}
    torch.testing.assert_close(dict(shipped(run)[1]), average)


def test_a_schedule_free_run_is_taken_over_where_it_ended(project):
    project.use_mlflow()
    project.train(*PLAIN, SCHEDULE_FREE, "train.epochs=2", id="first")
    source = key("warm_start", {"from": "run:first@latest", "state": True})
    run = project.train(*PLAIN, SCHEDULE_FREE, source, id="second").run
    torch.testing.assert_close(dict(shipped(run)[1]), mean_points()[-1])


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_several_processes_ship_what_one_does(project, strategy):
    several = "train.processes=2", f"train.strategy={strategy}"
    run = assert_exact(project, *PLAIN, SCHEDULE_FREE, *several, at=[9])
    torch.testing.assert_close(dict(shipped(run)[1]), mean_points()[-1])


def test_sharded_16_bit_weights_resume_with_their_average(project):
    several = "train.processes=2", "train.strategy=fsdp", "train.ema=0.9"
    run = assert_exact(project, key("model", shipping("Half")), *several, at=[9])
    assert any(each.any() for each in state_of(run)["ema_residuals"].values())
    assert_equal_tensors(shipped(run)[1], state_of(run)["ema"])


@pytest.mark.parametrize("source", ["run", "file"])
def test_a_warm_start_takes_over_the_buffers_that_were_saved(project, source):
    project.use_mlflow()
    first = project.train(key("model", shipping("Scaled")), id="first").run
    checkpoint, weights = shipped(first, "best")
    write_weights(first.files, checkpoint, file := project.folder / "first.safetensors")
    start = {"from": "run:first" if source == "run" else str(file), "into": "0"}
    wrapped = key("model", shipping("with_identity")), key("warm_start", start), "train=null"
    imported, taken = shipped(project.train(*wrapped, id="second").run)
    assert non_persistent.as_weights(taken) == {
        "0.scale": non_persistent.as_weights(weights)["scale"]
    }
    assert imported.metrics == checkpoint.metrics


def test_an_optimizer_that_is_taken_over_keeps_its_types(project):
    project.use_mlflow()
    half = key("model", shipping("Half")), key("train.optimizer", shipping("MasterSGD", lr=0.01))
    project.train(*half, "train.epochs=2", id="first")
    source = key("warm_start", {"from": "run:first@latest", "state": True})
    runs = project.train(*half, source, id="second").run, project.train(*half, id="whole").run
    taken, whole = (state_of(run)["optimizer"]["state"][0]["master"][0] for run in runs)
    assert torch.equal(taken, whole)

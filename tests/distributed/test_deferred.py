"""A model is built without its weights' values, and gets the same ones later."""

import copy

import pytest
import torch
from torch import nn

from tests.scaling import large_models
from trainrelay.distributed import deferred
from trainrelay.distributed.deferred import DeferredTensor, Recorder
from trainrelay.distributed.dtensor import RowShare
from trainrelay.errors import DataError
from trainrelay.recipe.sections.warm_start import WarmStartConfig
from trainrelay.warm_start.load import load_into
from trainrelay.warm_start.weights import Weights

SECOND_OF_THREE = RowShare(1, 3)


def build_deferred(make):
    torch.manual_seed(0)
    recorder = Recorder(SECOND_OF_THREE)
    with recorder.recording():
        model = make()
    recorder.finish(model)
    return model


def llama_with_adapter():
    import peft
    import transformers

    sizes = {"hidden_size": 192, "intermediate_size": 200, "num_attention_heads": 4}
    config = transformers.LlamaConfig(
        vocab_size=300, num_hidden_layers=2, tie_word_embeddings=True, **sizes
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))


def vision_transformer():
    import timm

    return timm.create_model("vit_tiny_patch16_224", depth=1)


def layers_of_torch():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(128, 2, 160, batch_first=True), 2)
    normed = nn.utils.parametrizations.spectral_norm(nn.Linear(160, 160))
    padded = nn.Embedding(300, 128, padding_idx=2)
    return nn.ModuleList([encoder, nn.LSTM(128, 128), normed, padded]).double()


def converted():
    """Two of its weights cross the size from which tensors are deferred, one in each direction."""
    return nn.Sequential(
        nn.Linear(100, 100).double(), nn.Linear(150, 150).half(), nn.Linear(400, 400)
    )


@pytest.mark.parametrize(
    "make", [large_models.Wide, layers_of_torch, llama_with_adapter, vision_transformer, converted]
)
def test_weights_and_random_numbers_are_those_of_a_plain_build(make):
    make()  # An import may draw numbers.
    model, after = build_deferred(make), torch.get_rng_state()
    torch.manual_seed(0)
    plain = make()
    assert torch.equal(torch.get_rng_state(), after)
    assert deferred.held_bytes(model) < 0.2 * deferred.held_bytes(plain)
    assert {type(each) for each in model.buffers()} <= {torch.Tensor}
    for built in (copy.deepcopy(model), model):
        deferred.materialize(built)
        for part in (nn.Module.named_parameters, nn.Module.named_buffers):
            torch.testing.assert_close(dict(part(built)), dict(part(plain)), rtol=0, atol=0)
        trains = [[each.requires_grad for each in own.parameters()] for own in (built, plain)]
        assert trains[0] == trains[1]
    assert torch.equal(torch.get_rng_state(), after)


@pytest.mark.parametrize(
    "fill",
    [
        lambda: nn.LazyLinear(200)(torch.ones(1, 200)),
        lambda: setattr(nn.Linear(2, 2).weight, "data", torch.randn(200, 200)),
    ],
)
def test_a_plain_weight_is_never_given_deferred_data(fill):
    with pytest.raises(deferred.NeedsValues, match="larger data"):
        build_deferred(fill)


def test_what_else_holds_a_large_tensor_gets_a_real_one():
    model = build_deferred(large_models.Wide)
    assert type(model.constants[0]) is torch.Tensor
    assert isinstance(model.blocks[4].weight, DeferredTensor)
    deferred.materialize(model)
    assert model.blocks[4].weight.no_decay and model.tied.weight is model.first.weight


def test_a_warm_start_looks_only_at_its_own_rows():
    model, settings = build_deferred(lambda: nn.Linear(200, 200)), WarmStartConfig(**{"from": "a"})
    weight, rows = torch.full((200, 200), torch.nan), slice(67, 134)
    with pytest.raises(DataError, match="holds NaN"):
        load_into(model, Weights({"weight": weight, "bias": torch.ones(200)}), settings)
    weight[rows] = torch.rand(67, 200)
    load_into(model, Weights({"weight": weight, "bias": torch.ones(200)}), settings)
    deferred.materialize(model)
    assert torch.equal(model.weight[rows], weight[rows])

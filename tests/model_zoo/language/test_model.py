"""The model as the recipe builds and fills it, its loss, and its adapter."""

import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

from tests.harness.language import FAMILIES, tiny_model
from tests.model_zoo.samples import tiny_distilbert
from trainrelay.errors import DataError, RecipeError
from trainrelay.model_zoo.hub_models import Tokenize, save_tokenizer, text_classifier
from trainrelay.model_zoo.language.data import pad
from trainrelay.model_zoo.language.model import causal_lm, save_adapter
from trainrelay.model_zoo.language.objective import NextToken
from trainrelay.recipe.code.builder import Builder
from trainrelay.recipe.load import load
from trainrelay.warm_start.load import load_into
from trainrelay.warm_start.sources import file


def sample(length, prompt):
    ids = torch.randint(259, (length,), generator=torch.Generator().manual_seed(length))
    return {"input_ids": ids, "labels": ids.where(torch.arange(length) >= prompt, -100)}


SAMPLES = [sample(12, 9), sample(5, 3), sample(8, 4)]
BATCH = pad(SAMPLES)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {name: tiny_model(tmp_path_factory.mktemp(name), name) for name in FAMILIES}


@pytest.fixture
def filled(monkeypatch):
    def filled(folder, *overrides):
        monkeypatch.setenv("DATA", "rows.jsonl")
        monkeypatch.setenv("MODEL", str(folder))
        loaded = load("causal_lm", overrides)
        model, settings = Builder(loaded, loaded.stages[0], {}).build("model"), loaded.recipe
        load_into(model, file.load(start := settings.warm_start, file.pin(start)), start)
        return model.eval()

    return filled


def published(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def randomize_adapter(model):
    for each in model.parameters():
        if each.requires_grad:
            torch.nn.init.normal_(each, std=0.1)
    return model


@pytest.mark.parametrize("lora", ["{r: 2}", "null"])
@pytest.mark.parametrize("family", FAMILIES)
def test_untrained_loss_is_that_of_transformers(filled, folders, family, lora):
    model = filled(folders[family], f"model.args.lora={lora}")
    expected = published(folders[family])(**BATCH).loss
    torch.testing.assert_close(NextToken().loss(model, BATCH), expected)
    trains = {"lora_" in name for name, each in model.named_parameters() if each.requires_grad}
    assert trains == {lora != "null"}


def test_a_file_without_the_top_level_fills_a_model_with_whole_modules_to_train(filled, tmp_path):
    """GPT-2's published files are of this kind."""
    weights = load_file(path := tiny_model(tmp_path, "gpt2") / "model.safetensors")
    bare = {key.removeprefix("transformer."): each.clone() for key, each in weights.items()}
    bare["ln_f.bias"] += 1
    save_file(bare, tmp_path / "new", {"format": "pt"})
    (tmp_path / "new").replace(path)
    model = filled(tmp_path, "model.args.lora.modules_to_save=[ln_f]")
    torch.testing.assert_close(NextToken().loss(model, BATCH), published(tmp_path)(**BATCH).loss)


def test_a_tensor_that_a_file_of_experts_lacks_is_not_made_up(filled, tmp_path):
    weights = load_file(path := tiny_model(tmp_path, "mixtral") / "model.safetensors")
    del weights["model.norm.weight"]
    save_file(weights, tmp_path / "new")
    (tmp_path / "new").replace(path)
    with pytest.raises(RecipeError, match=r"model\.norm"):
        filled(tmp_path)


def test_weighted_parts_give_the_loss_and_the_metric_of_the_whole(filled, folders):
    model, objective = filled(folders["llama"]), NextToken()
    parts, metrics = [pad(SAMPLES[:1]), pad(SAMPLES[1:])], objective.metrics()
    assert [objective.weight(part) for part in parts] == [3, 6]
    whole = objective.loss(model, BATCH)
    weighted = sum(objective.loss(model, part) * objective.weight(part) for part in parts) / 9
    for part in parts:
        objective.score(metrics, model(**objective.inputs(part)[1]), part)
    torch.testing.assert_close(weighted, whole)
    assert metrics["loss"].compute().item() == pytest.approx(whole.item())
    assert objective.loss(model, pad([sample(4, 4)])) == 0


def test_gradient_checkpointing_recomputes_the_layers_and_changes_no_gradient(filled, folders):
    def backward(setting):
        model = filled(folders["gpt2"], f"model.args.gradient_checkpointing={setting}").train()
        calls = []
        model.transformer.h[0].ln_1.register_forward_hook(lambda *_: calls.append(1))
        torch.manual_seed(0)
        NextToken().loss(randomize_adapter(model), BATCH).backward()
        return len(calls), [each.grad for each in model.parameters() if each.requires_grad]

    (once, plain), (twice, recomputed) = backward("false"), backward("true")
    assert (once, twice) == (1, 2)
    torch.testing.assert_close(recomputed, plain, rtol=0, atol=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_peft_loads_the_adapter_and_agrees(filled, folders, tmp_path, family):
    model = randomize_adapter(filled(folders[family]))
    save_adapter(tmp_path, model)
    loaded = peft.PeftModel.from_pretrained(published(folders[family]), tmp_path / "adapter")
    torch.testing.assert_close(loaded(**BATCH).logits, model(**BATCH).logits)
    settings = json.loads((tmp_path / "adapter/adapter_config.json").read_text())
    assert settings["target_modules"] == sorted(settings["target_modules"])
    assert str(folders[family]) not in json.dumps(settings)


def test_an_encoder_is_refused(tmp_path):
    transformers.BertConfig().save_pretrained(tmp_path / "bert")
    for folder in (tmp_path / "bert", tiny_distilbert(tmp_path / "distilbert")):
        with pytest.raises(DataError, match="bert model, which is no causal language model"):
            causal_lm(str(folder))


@pytest.mark.parametrize(
    ("lora", "message"),
    [
        ({"lora_alfa": 4}, "did you mean lora_alpha"),
        ({"use_dora": True}, "from the base model's weights"),
        ({"init_lora_weights": "pissa"}, "from the base model's weights"),
        ({"target_modules": ["query"]}, "model.args.lora: .*query"),
    ],
)
def test_bad_adapter_settings_are_named(folders, lora, message):
    with pytest.raises(RecipeError, match=message):
        causal_lm(str(folders["llama"]), lora)


def test_a_tokenizer_with_no_padding_token_serves_a_classifier(folders, tmp_path):
    name, samples = str(folders["gpt2"]), [("cat", 0), ("What does it say?", 1)]
    save_tokenizer(tmp_path, name)
    batch, saved = Tokenize(name)(samples), Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    encoded = saved.encode_batch([text for text, _ in samples])
    assert [each.ids for each in encoded] == batch["input_ids"].tolist()
    model = text_classifier(name, 2).eval()
    torch.testing.assert_close(
        model(**batch).logits[:1], model(**Tokenize(name)(samples[:1])).logits
    )

import pytest
import transformers

from tests.harness.language import tiny_tokenizer
from trainrelay.errors import RecipeError
from trainrelay.export.settings_trial import try_settings

WINDOW = {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "lora", "config"),
    [
        ("gpt2", ["c_attn"], {}),
        ("qwen2", ["q_proj"], WINDOW),
        ("qwen3_moe", ["v_proj"], {"num_hidden_layers": 1}),
    ],
)
def test_a_family_ships_with_each_weight_stored_once(language_recipe, export, family, lora, config):
    import onnx

    shipped = export(language_recipe(family, lora=lora, **config))
    assert shipped.passed and not shipped.report["refusals"], shipped.text
    stored = onnx.load(shipped.folder / "model.onnx").graph.initializer
    vocabulary = shipped.model.config.vocab_size
    tables = [each for each in stored if vocabulary in each.dims]
    assert len(tables) == (1 if shipped.model.config.tie_word_embeddings else 2)
    assert not any("lora" in each.name for each in stored)


def test_a_model_with_another_kind_of_cache_is_refused_before_training(language_recipe, tmp_path):
    sizes = {"vocab_size": 330, "hidden_size": 8, "num_hidden_layers": 1, "state_size": 2}
    transformers.MambaForCausalLM(transformers.MambaConfig(**sizes)).save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    with pytest.raises(RecipeError, match="MambaForCausalLM is not keys and values"):
        try_settings(language_recipe(base=tmp_path))


@pytest.mark.parametrize(
    ("override", "problem"),
    [
        ("objective.args.keys=[input_ids, labels]", "inputs are input_ids, labels"),
        ("model={target: 'torch.nn:Identity'}", "Identity is no causal language model"),
        ("export.formats=[onnx, pt2]", "can only be onnx"),
    ],
)
def test_a_recipe_that_cannot_generate_is_refused_before_training(
    language_recipe, override, problem
):
    with pytest.raises(RecipeError, match=problem):
        try_settings(language_recipe("llama", override))

"""How a candidate is judged and calibrated. PyTorch stands in for the full-precision file."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.harness.language import examples
from trainrelay.artifact.decoder import STEP_INPUTS, Decoder
from trainrelay.evaluation.language.texts import Text, encoder_of_recipe
from trainrelay.export.errors import CannotShip
from trainrelay.export.gate.gate import GateFindings
from trainrelay.export.generation.cached_model import torch_decoder
from trainrelay.export.optimize.generation.calibration import CacheCalibration
from trainrelay.export.optimize.generation.validation import GenerationValidator
from trainrelay.export.reference_model import ReferenceModel

CACHE = len(STEP_INPUTS)


@pytest.fixture(scope="module")
def reference(language_recipe):
    return ReferenceModel.untrained(language_recipe("llama"))


@pytest.fixture(scope="module")
def validator(reference):
    texts = [Text({"prompt": row["prompt"]}, row["completion"]) for row in examples("prompt", 12)]
    findings = GateFindings({}, batch_sizes={1, 16}, sizes={"total": (1, 127)})
    data = SimpleNamespace(samples=reference.data.samples, most_tokens=2048)
    with encoder_of_recipe(reference.builder, data) as encoder:
        yield GenerationValidator(texts, encoder, Decoder(*torch_decoder(reference)), findings, 0)


def test_the_same_file_loses_nothing(validator):
    found = validator.measure(validator.full)
    assert (found.drop, found.changed_answers, found.metrics["changed_texts"]) == (0, 0, 0)
    validator.check_sizes(validator.full, found)


def test_damage_that_only_generation_shows_is_counted(validator):
    def forgetful(inputs):
        return validator.full([*inputs[:CACHE], *map(torch.zeros_like, inputs[CACHE:])])

    found = validator.measure(forgetful)
    assert found.drop == 0 and found.changed_answers > 0.5 and found.metrics["changed_texts"] == 1


def test_one_changed_token_counts_once(validator):
    def other_first_token(inputs):
        logits, *cache = validator.full(inputs)
        is_prompt = len(logits) > 1 and not inputs[CACHE].shape[2]
        return [-logits if is_prompt else logits, *cache]

    found = validator.measure(other_first_token)
    assert found.metrics["changed_texts"] == 1 and 1 / 32 <= found.changed_answers < 0.06


def test_damage_that_greedy_generation_hides_is_a_drop(validator):
    def too_sure(inputs):
        logits, *cache = validator.full(inputs)
        return [2 * logits, *cache]

    found = validator.measure(too_sure)
    low, high = found.find_interval()
    assert found.changed_answers == 0 and 0 < low < found.drop < high


def test_a_candidate_must_be_finite_on_the_longest_prompt(validator):
    def overflowing(inputs):
        logits, *cache = validator.full(inputs)
        return [logits * torch.inf if inputs[1].shape[1] > 120 else logits, *cache]

    with pytest.raises(CannotShip, match=r"not finite on input_ids of shape \[1, 126\]"):
        validator.check_sizes(overflowing, validator.measure(overflowing))


def test_calibration_feeds_prompts_and_steps_with_their_real_caches(reference):
    decoder = Decoder(*torch_decoder(reference))
    prompts, step = CacheCalibration(reference, decoder).feeds[:2]
    assert prompts["past_key_values.0.key"].shape[2] == 0 and step["input_ids"].shape[1] == 1
    whole = np.concatenate([prompts["input_ids"], step["input_ids"]], 1)
    expected = decoder.feed(whole, step["attention_mask"])[0]
    np.testing.assert_allclose(decoder.run(list(step.values()))[0], expected, atol=1e-4)

"""One real export. The wrong files are that file with an edit to its graph."""

import inspect
from collections import deque
from functools import partial, wraps

import numpy as np
import onnx
import pandas as pd
import pytest
import torch
import transformers
from mlflow.exceptions import MlflowException

from trainrelay.artifact.decoder import Decoder
from trainrelay.artifact.model_artifact import ModelArtifact
from trainrelay.artifact.processor_runtime import Processor
from trainrelay.artifact.pyfunc_model import RowModel
from trainrelay.artifact.runner import OnnxRunner
from trainrelay.errors import Refused
from trainrelay.export.formats.base import Exporter
from trainrelay.export.formats.onnx import OnnxFormat
from trainrelay.export.generation import gate
from trainrelay.export.settings_trial import try_settings
from trainrelay.model_zoo.processors import generation
from trainrelay.serving.inputs import SampleReader
from trainrelay.serving.predictor import VersionPredictor
from trainrelay.serving.trial import try_version
from trainrelay.store.local_files import LocalFiles

ONE_LAYER = {"lora": ["q_proj", "v_proj"], "num_hidden_layers": 1}


@pytest.fixture(scope="module")
def shipped(language_recipe, export):
    return export(language_recipe(**ONE_LAYER))


@pytest.fixture(scope="module")
def decoder(shipped):
    run = OnnxRunner(shipped.folder / "model.onnx", list(shipped.shapes("inputs")), threads=1)
    return Decoder(run, shipped.metadata["signature"])


@pytest.fixture
def export_edited(shipped, export, monkeypatch):
    def export_edited(name=None, *nodes, builder=shipped.builder):
        """The graph reads `edited` in place of its input `name`. `nodes` compute that."""
        model = onnx.load(shipped.folder / "model.onnx")
        for node in model.graph.node:
            node.input[:] = ["edited" if each == name else each for each in node.input]
        for text in reversed(nodes):
            model.graph.node.insert(0, onnx.parser.parse_node(text))
        exporter = Exporter("dynamo", lambda module, example, signature, to: onnx.save(model, to))
        monkeypatch.setattr(OnnxFormat, "exporters", [exporter])
        return export(builder)

    return export_edited


def test_the_file_takes_and_returns_the_cache(shipped):
    assert shipped.shapes("inputs") == {
        "input_ids": ["batch", "tokens"],
        "attention_mask": ["batch", "total"],
        "position_ids": ["batch", "tokens"],
        "logits_to_keep": ["kept"],
        "past_key_values.0.key": ["batch", 2, "past", 8],
        "past_key_values.0.value": ["batch", 2, "past", 8],
    }
    assert list(shipped.shapes("outputs")) == ["logits", "present.0.key", "present.0.value"]
    assert shipped.metadata["generation"] == {"context": 128}
    report = shipped.report
    assert report["checked_sizes"]["total"] == [1, 127] and report["rows"] == 6
    assert report["matches_training"]
    assert report["metrics"]["export"] == pytest.approx(report["metrics"]["pytorch"], abs=1e-4)
    assert report["processor"]["prediction_fields"] == ["text", "finish_reason", "tokens"]


def test_it_writes_what_the_model_writes_with_its_adapter(shipped, decoder):
    processor = Processor.load(shipped.folder / "processor")
    rows = [processor.read({"prompt": text, "max_new_tokens": 12}) for text in ("Hi", "A cow says")]
    predictions = processor.predict(decoder.run, rows, decoder.signature)
    for row, prediction in zip(rows, predictions, strict=True):
        prompt = torch.tensor([processor.instance.encode_prompt(row)])
        generate = partial(shipped.model.generate, prompt, max_new_tokens=12, do_sample=False)
        written = generate()[0, prompt.shape[1] :].tolist()
        assert prediction["text"] == processor.instance.decode(written)
        with shipped.model.disable_adapter():
            assert generate()[0, prompt.shape[1] :].tolist() != written


def test_scores_through_the_cache_are_the_models_own(shipped, decoder, monkeypatch):
    monkeypatch.setattr("trainrelay.artifact.decoder._SCORED_AT_ONCE", 4)
    ids, scored = list(range(40, 60)), [n % 3 > 0 and n > 4 for n in range(20)]
    logits = shipped.model(torch.tensor([ids])).logits[0, :-1].detach()
    expected = logits.log_softmax(1)[range(19), ids[1:]]
    log_probs, best = decoder.score(ids, scored)
    np.testing.assert_allclose(log_probs, expected[scored[1:]], atol=1e-4)
    assert best.tolist() == logits.argmax(1)[scored[1:]].tolist()


FIRST_POSITION = "first = ReduceMin(position_ids, axis)"
LAST_AXIS = "axis = Constant<value = int64[1] {1}>()"


@pytest.mark.parametrize(
    ("name", "nodes", "case"),
    [
        pytest.param(
            "position_ids",
            [LAST_AXIS, FIRST_POSITION, "edited = Sub(position_ids, first)"],
            "a prompt of 1 token, with a cache",
            id="positions that start again with each call",
        ),
        pytest.param(
            "position_ids",
            ["top = Constant<value = int64 {100}>()", "edited = Min(position_ids, top)"],
            "positions from 0 to 127",
            id="positions that stop before the context does",
        ),
        pytest.param(
            "past_key_values.0.key",
            ['edited = Identity("past_key_values.0.value")'],
            "a prompt of 1 token, with a cache",
            id="values in place of keys",
        ),
        pytest.param(
            "attention_mask",
            ["one = Constant<value = int64 {1}>()", "edited = Max(attention_mask, one)"],
            "a padded batch of 2 prompts",
            id="no mask",
        ),
    ],
)
def test_a_wrong_file_is_refused(export_edited, name, nodes, case):
    edited = export_edited(name, *nodes)
    assert not edited.passed
    assert "its logits differ by" in edited.text and f"on {case}" in edited.text


def scale_logits(monkeypatch, factor):
    run = OnnxRunner.__call__

    def scaled(self, inputs):
        logits, *cache = run(self, inputs)
        return [logits * np.float32(factor), *cache]

    monkeypatch.setattr(OnnxRunner, "__call__", scaled)


def test_a_small_error_passes_only_where_pytorch_is_as_unsteady(export_edited, monkeypatch):
    scale_logits(monkeypatch, 1.0005)
    assert "differ by 0.0005 of their scale" in export_edited().text

    monkeypatch.setattr(gate, "NUDGES", [10.0] * 3)
    excused = export_edited()
    assert excused.passed, excused.text
    assert any("PyTorch's own rounding" in note for note in excused.report["notes"])


def test_a_generate_that_does_more_than_forward_is_not_rounding(export_edited, monkeypatch):
    prepare = transformers.LlamaForCausalLM.prepare_inputs_for_generation

    @wraps(prepare)
    def with_other_positions(*args, **kwargs):
        inputs = prepare(*args, **kwargs)
        return inputs | {"position_ids": inputs["position_ids"] * 2}

    name = "prepare_inputs_for_generation"
    monkeypatch.setattr(transformers.LlamaForCausalLM, name, with_other_positions)
    assert "at generated token 2, its logits differ" in export_edited().text


def test_a_raised_tolerance_excuses_no_worse_loss(language_recipe, export_edited, monkeypatch):
    scale_logits(monkeypatch, 1.3)
    builder = language_recipe("llama", "export.tolerance=0.5", **ONE_LAYER)
    edited = export_edited(builder=builder)
    assert not edited.passed and "its loss is" in edited.text


def test_weights_that_are_not_those_that_trained_are_refused(shipped, export):
    def without_adapter(weights):
        return {name: each * ("lora_B" not in name) for name, each in weights.items()}

    assert "is not the one that was trained" in export(shipped.builder, without_adapter).text


def test_a_processor_that_prompts_otherwise_than_training_is_refused(language_recipe):
    with pytest.raises(Refused, match=r"row 0, the input 'input_ids' has 1 at \[0\] where"):
        try_settings(language_recipe("llama", "data.val.args.start=[0]"))


def test_a_processor_that_counts_positions_wrongly_is_refused(language_recipe, tmp_path):
    source = inspect.getsource(generation)
    (tmp_path / "miscounting.py").write_text(source.replace("[:, -count:]", "[:, :count]"))
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(tmp_path)
        builder = language_recipe(module="miscounting")
        with pytest.raises(Refused, match="the logits of its last call differ"):
            try_settings(builder)


def test_a_table_of_prompts_warns_only_of_a_misspelt_option(shipped, tmp_path, caplog):
    predictor = VersionPredictor(1, ModelArtifact(LocalFiles(shipped.folder), "", shipped.report))
    (table := tmp_path / "questions.csv").write_text("id,prompt,max_new_token\n1,Hi,3\n")
    assert len(list(SampleReader([table], predictor, []))) == 1
    [warning] = [each for each in caplog.messages if "has no column" in each]
    assert warning.endswith("did you mean max_new_token?")


def test_serving_refuses_only_the_row_that_is_past_the_context(shipped):
    predictor = VersionPredictor(1, ModelArtifact(LocalFiles(shipped.folder), "", shipped.report))
    assert try_version(predictor, answered := deque()) is None and answered
    rows = [{"prompt": text, "max_new_tokens": 5} for text in ("Hi", "? " * 200, "A cow says")]
    first, refused, last = predictor.predict(list(map(predictor.read, rows)))
    assert refused.field == "prompt" and "the model's context holds 128" in refused.message

    model = RowModel(shipped.folder, ["CPUExecutionProvider"])
    assert model.predict(pd.DataFrame(rows[::2])) == [first, last]
    with pytest.raises(MlflowException, match="row 1: the field prompt has"):
        model.predict(pd.DataFrame(rows))

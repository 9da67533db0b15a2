import pytest
import tokenizers
import torch

from tests.model_zoo.samples import tiny_dinov2, tiny_distilbert
from trainrelay.errors import DataError
from trainrelay.model_zoo.hub_models import LinearProbe, Tokenize, save_tokenizer, text_classifier

SAMPLES = [("fine", 1), ("very " * 20 + "dull film", 0)]


@pytest.fixture(scope="module")
def name(tmp_path_factory):
    return str(tiny_distilbert(tmp_path_factory.mktemp("distilbert")))


def test_batches_are_as_long_as_their_longest_text_up_to_a_limit(name):
    tokenize = Tokenize(name, max_length=8)
    assert tokenize(SAMPLES[:1])["input_ids"].shape == (1, 3)
    assert tokenize(SAMPLES)["attention_mask"].sum(1).tolist() == [3, 8]
    assert tokenize(SAMPLES)["labels"].tolist() == [1, 0]


def test_saved_tokenizer_gives_the_same_ids_without_transformers(name, tmp_path):
    save_tokenizer(tmp_path, name, max_length=8)
    saved = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    ids = [encoding.ids for encoding in saved.encode_batch([text for text, _ in SAMPLES])]
    assert ids == Tokenize(name, max_length=8)(SAMPLES)["input_ids"].tolist()


def test_padding_does_not_change_a_prediction(name):
    model, tokenize = text_classifier(name, classes=3).eval(), Tokenize(name)
    alone, padded = (model(**tokenize(samples)).logits for samples in (SAMPLES[:1], SAMPLES))
    assert alone.shape == (1, 3)
    torch.testing.assert_close(padded[:1], alone)


def test_probe_is_one_linear_layer_beside_its_backbone(tmp_path):
    model = LinearProbe(str(tiny_dinov2(tmp_path)), classes=3)
    outside = [key for key in model.state_dict() if not key.startswith("backbone.")]
    assert outside == ["head.weight", "head.bias"]
    assert model(torch.rand(2, 3, 28, 28)).shape == (2, 3)


def test_folder_without_a_model_is_named(tmp_path):
    with pytest.raises(DataError, match=f"cannot load {tmp_path}"):
        text_classifier(str(tmp_path), 2)

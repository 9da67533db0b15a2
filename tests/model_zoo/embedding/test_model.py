"""The model and its processor give the vectors that sentence-transformers gives."""

import json
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch

from tests.model_zoo.embedding.saved import tiny_model, write
from trainrelay.errors import DataError, RecipeError
from trainrelay.model_zoo.embedding.collate import TokenizeTexts, save_tokenizer
from trainrelay.model_zoo.embedding.model import TextEmbedder
from trainrelay.model_zoo.processors.embedding import TextEmbedding
from trainrelay.recipe.load import load
from trainrelay.warm_start.load import load_into
from trainrelay.warm_start.weights import Weights

pytestmark = pytest.mark.xdist_group("zoo-recipes")

TEXTS = ["a", "Two Words", " é spaced ", "far too long " * 9]
MEAN = {"pooling_mode_mean_tokens": True}
PROMPTS = {
    "prompts": {"query": "q: ", "document": "doc: ", "any": "x"},
    "default_prompt_name": "any",
}
DENSE = {"in_features": 32, "out_features": 6, "activation_function": "torch.nn.modules.GELU"}
MODES = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
MODELS = {
    "plain": {},
    "dense": {"pooling": MEAN | {"pooling_mode_cls_token": True}, "dense": DENSE},
    "prompts": {"pooling": {"pooling_mode": MODES}, "general": PROMPTS},
    "unpooled": {"pooling": {"pooling_mode": MODES, "include_prompt": False}, "general": PROMPTS},
    "lower and cut": {
        "pooling": MEAN,
        "settings": {"do_lower_case": True},
        "general": {"truncate_dim": 5},
    },
    "t5": {"family": "t5", "pooling": MEAN},
    "left-padded decoder": {"family": "qwen3", "pooling": {"pooling_mode_lasttoken": True}},
}


def assert_as_the_library(name, library, folder, monkeypatch):
    monkeypatch.setenv("MODEL", name)
    monkeypatch.setenv("DATA", "unused")
    model, collate = TextEmbedder(name).eval(), TokenizeTexts(name)
    weights = Weights(safetensors.torch.load_file(f"{name}/model.safetensors"))
    load_into(model, weights, load("embedding").recipe.warm_start)
    save_tokenizer(folder, name, collate.max_length)
    processor = TextEmbedding(collate.prompts, collate.unpooled, str(folder / "tokenizer.json"))
    assert ("input_type" in processor.fields) == any(library.prompts.values())
    encoders = {None: library.encode, "query": library.encode_query}
    for kind, encode in (encoders | {"document": library.encode_document}).items():
        rows = [{"text": text, "input_type": kind} for text in TEXTS]
        inputs = {k: torch.from_numpy(v) for k, v in processor.preprocess(rows).items()}
        found = model(**inputs)["embedding"].detach().numpy()
        np.testing.assert_allclose(found, encode(TEXTS), atol=1e-5)
        if kind:
            torch.testing.assert_close(collate(rows)["text"], inputs)


@pytest.mark.parametrize("kind", MODELS)
def test_vectors_are_the_librarys(tmp_path, monkeypatch, kind):
    from sentence_transformers import SentenceTransformer

    name = tiny_model(tmp_path / "published", **MODELS[kind])
    library = SentenceTransformer(name, device="cpu")
    assert_as_the_library(name, library, tmp_path, monkeypatch)
    library.save(again := str(tmp_path / "saved"), create_model_card=False)
    assert_as_the_library(again, SentenceTransformer(again, device="cpu"), tmp_path, monkeypatch)


def test_given_prompts_and_limit_replace_the_models(tmp_path):
    name = tiny_model(tmp_path, pooling=MEAN, general=PROMPTS)
    collate = TokenizeTexts(name, max_length=40, query_prompt="")
    batch = collate([{"query": "ab", "positive": "z" * 99}])
    assert batch["query"]["input_ids"].tolist() == [[2, 4, 5, 3]]
    assert batch["positive"]["input_ids"].shape == (1, 40)
    with pytest.raises(RecipeError, match=r"max_length is 65, but .* takes 3 to 64"):
        TokenizeTexts(name, max_length=65)


def test_what_would_give_other_vectors_is_refused(tmp_path):
    tiny_model(good := tmp_path / "good", **MODELS["dense"])
    listed = json.loads((good / "modules.json").read_text())
    changes = {
        "modules are Transformer, Pooling, mine.Dense": (
            "modules.json",
            [*listed[:2], listed[2] | {"type": "mine.Dense"}],
        ),
        "which is outside it": ("modules.json", [*listed[:2], listed[2] | {"path": "../good"}]),
        "sets query_length to 8": ("sentence_bert_config.json", {"query_length": 8}),
        "pooling mode is median": ("1_Pooling/config.json", {"pooling_mode": "median"}),
        "which torch.nn lacks": ("2_Dense/config.json", DENSE | {"activation_function": "my.GELU"}),
        "do not fit": ("2_Dense/config.json", DENSE | {"out_features": 7}),
    }
    for number, (message, (file, content)) in enumerate(changes.items()):
        write(shutil.copytree(good, folder := tmp_path / str(number)) / file, content)
        with pytest.raises(DataError, match=message):
            TextEmbedder(str(folder))

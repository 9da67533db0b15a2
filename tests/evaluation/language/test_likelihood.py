"""Bits per byte are fair to any tokenizer, template and context."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
from tokenizers import Tokenizer, normalizers

from tests.harness.language import CHATML, tiny_model
from trainrelay.artifact.decoder import TokenScores
from trainrelay.artifact.processor_runtime import PROCESSOR_SPEC, Processor
from trainrelay.errors import RecipeError
from trainrelay.evaluation.language.likelihood import (
    ScoredText,
    TextScore,
    compare_texts,
    score_text,
    text_figures,
)
from trainrelay.evaluation.language.texts import Text, TextEncoder, fit_both
from trainrelay.model_zoo.processors import generation
from trainrelay.model_zoo.processors.generation_files import save_generation_files
from trainrelay.recipe.sections.promote import PromoteConfig

BYTES, WORDS = 259, 320
ASK = {"prompt": "What does cat 1 say?"}


class Coin:
    """A model that gives each right token one chance in two."""

    def score(self, ids, scored):
        self.ids, self.targets = ids, np.array(ids)[scored]
        return TokenScores(np.full(len(self.targets), math.log(0.5)), self.targets)


@pytest.fixture
def encoder(tmp_path_factory):
    def encoder(vocab, template=None, context=128, normalizer=None):
        folder = tmp_path_factory.mktemp("processor")
        base = tiny_model(folder / "base", "llama", template, vocab)
        save_generation_files(folder, str(base))
        if normalizer:
            tokenizer = Tokenizer.from_file(file := str(folder / generation.TOKENIZER))
            tokenizer.normalizer = normalizer
            tokenizer.save(file)
        source = Path(shutil.copy(generation.__file__, folder)).name
        spec = {"source": source, "target": "TextGenerator", "args": {"context": context}}
        (folder / PROCESSOR_SPEC).write_text(json.dumps(spec))
        return TextEncoder(Processor.load(folder), most_tokens=2048)

    return encoder


def test_an_answer_has_its_own_bytes_and_one_end_token_under_any_template(encoder):
    text = Text(ASK, "Le chat dit « miaou » 🐈")
    size = len(text.answer.encode())
    for template in (None, CHATML):
        reader, model = encoder(BYTES, template), Coin()
        found = score_text(reader, model, text)
        assert (found.bytes, found.tokens) == (size, size + 1)
        assert found.bits == pytest.approx(size + 1)
        assert model.targets[-1] in reader.end_ids
    fewer = score_text(encoder(WORDS), Coin(), Text(ASK, " The cat says meow."))
    assert fewer.bytes == 19 and fewer.tokens < 10


def test_a_tokenizer_pays_for_what_it_cannot_write(encoder):
    text = Text(ASK, "THE Cat")
    plain, lower = (
        score_text(encoder(BYTES, normalizer=each), Coin(), text)
        for each in (None, normalizers.Lowercase())
    )
    assert lower.nats == plain.nats and lower.bits == pytest.approx(plain.bits + 4 * 8)


def test_a_template_that_trims_an_answer_loses_nothing(encoder):
    trimming = CHATML.replace("message.content", "(message.content | trim)")
    found = score_text(encoder(BYTES, trimming), Coin(), Text(ASK, " meow\n"))
    assert (found.bytes, found.tokens, found.bits) == (6, 5, pytest.approx(5))


@pytest.mark.parametrize("word", [" The cat says meow.", "猫は鳴く"])
def test_both_are_scored_on_the_start_that_fits_both(encoder, word):
    short, long = encoder(BYTES, context=64), encoder(WORDS, CHATML)
    text = Text(ASK, word * 5)
    assert long.fit(text) == text
    shared = fit_both(text, long, short)
    assert shared == fit_both(text, short, long)
    assert not shared.ends and text.answer.startswith(shared.answer)
    if " " in word:
        assert text.answer[len(shared.answer)] == " "
    models = Coin(), Coin()
    scores = [score_text(*pair, shared) for pair in zip((short, long), models, strict=True)]
    assert 64 - 6 < len(models[0].ids) <= 64
    assert scores[0].bytes == scores[1].bytes == scores[0].tokens
    assert models[1].targets[-1] not in long.end_ids


def test_every_room_is_used_and_none_is_exceeded(encoder):
    reader, text = encoder(BYTES), Text(ASK, "abc")
    prompt = len(reader.encode(text)[0])
    found = []
    for reader.limit in range(prompt, prompt + 5):
        found.append((cut := reader.fit(text)) and cut[1:])
    assert found == [None, ("a", False), ("ab", False), ("abc", False), ("abc", True)]


def test_a_row_that_a_template_refuses_is_not_taken(encoder):
    refusal = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}"
    turns = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]
    strict = encoder(WORDS, refusal + CHATML)
    assert strict.takes(Text({"messages": turns[1:]}, "Hi"))
    assert not strict.takes(Text({"messages": turns}, "Hi"))


def test_a_version_without_the_processor_is_told_what_it_needs():
    with pytest.raises(RecipeError, match="encode_prompt, encode_completion"):
        TextEncoder(None, 2048)


def score_of(size, rate):
    return TextScore(size * rate, size, size * rate * math.log(2), 0, size)


def test_long_answers_weigh_more():
    assert text_figures([score_of(90, 1), score_of(10, 3)])["bits_per_byte"] == pytest.approx(1.2)


def test_the_interval_covers_no_gain_as_often_as_it_says():
    random, settings, covered = np.random.default_rng(0), PromoteConfig(confidence=0.95), 0
    for seed in range(100):
        sizes, rates = random.integers(5, 300, 150), random.uniform(0.5, 3, 150)
        sides = [list(map(score_of, sizes, rates + random.normal(0, 0.1, 150))) for _ in "ab"]
        scored = (ScoredText({}, pair) for pair in zip(*sides, strict=True))
        new, old = (text_figures(each)["bits_per_byte"] for each in sides)
        covered += abs(new - old) < compare_texts(scored, settings, seed).result().margin
    assert 82 <= covered <= 97


def test_a_slice_declines_in_bits_per_byte():
    rows = [{"language": "fr" if number % 4 == 0 else "en"} for number in range(300)]
    scored = (
        ScoredText(row, (score_of(50, 1.5 if row["language"] == "fr" else 0.5), score_of(50, 1)))
        for row in rows
    )
    found = compare_texts(scored, PromoteConfig(slices="language"), 0).result()
    assert found.rows == 300
    assert [(each.value, each.rows, each.gain, each.declines) for each in found.slices] == [
        ("fr", 75, -0.5, True),
        ("en", 225, 0.5, False),
    ]

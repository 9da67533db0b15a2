"""The generating processor, with a stand-in for the model whose answers are known."""

import json
import shutil
import sys

import numpy as np
import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from tests.harness.language import CHATML, END, TURN_END, examples, tiny_tokenizer
from trainrelay.artifact.processor_runtime import Processor, RowError
from trainrelay.model_zoo.processors import generation
from trainrelay.model_zoo.processors.generation_files import save_generation_files

CHAT = examples("messages", 1)[0]["messages"]
# It drops the reasoning of earlier answers, marks what is generated, and asks for the date.
REWRITING = (
    "{{ strftime_now('%d %b %Y') }}{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.role == 'system' %}{{ raise_exception('no system turn') }}{% endif %}"
    "{%- generation %}{{ m.content if loop.last else m.content.split('</think>')[-1] | trim }}"
    "{% endgeneration -%}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def sentencepiece():
    """As Llama 2's: it begins each text with a start token, and with a space."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    tokenizer.decoder = decoders.Metaspace(prepend_scheme="first")
    trainer = trainers.BpeTrainer(special_tokens=["<s>", "</s>"], show_progress=False)
    tokenizer.train_from_iterator([f"{row['text']}\n" for row in examples("text", 10)], trainer)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>"
    )


@pytest.fixture
def packaged(tmp_path):
    def packaged(tokenizer, **args):
        base, folder = tmp_path / "base", tmp_path / "processor"
        tokenizer.save_pretrained(base)
        settings = {"max_position_embeddings": 64, "eos_token_id": tokenizer.eos_token_id}
        transformers.LlamaConfig(**settings).save_pretrained(base)
        folder.mkdir()
        save_generation_files(folder, str(base))
        shutil.copy(generation.__file__, folder)
        spec = {"source": "generation.py", "target": "TextGenerator", "args": args}
        (folder / "processor.json").write_text(json.dumps(spec))
        return Processor.load(folder)

    return packaged


def predict(processor, answer, *rows):
    """`answer` gives the logits for a row's tokens, which the stand-in keeps in its cache."""
    names = ["input_ids", "attention_mask", "position_ids", "logits_to_keep"]
    inputs = [{"name": name, "dtype": "int64", "shape": ["batch"]} for name in names]
    inputs.append({"name": "past_key_values.0.key", "dtype": "int64", "shape": ["batch", 1, 0, 1]})
    signature = {"inputs": inputs, "outputs": [{"name": "logits"}, {"name": "present.0.key"}]}

    def run(arrays):
        ids, mask, positions, _, past = arrays
        tokens = np.concatenate([past[:, 0, :, 0], ids], 1)
        assert tokens.shape == mask.shape and tokens.shape[1] < 64
        assert (positions[:, -1] == np.maximum(mask.sum(1) - 1, 0)).all()
        logits = [answer(row[own == 1].tolist()) for row, own in zip(tokens, mask, strict=True)]
        return [np.array(logits, np.float32)[:, None], tokens[:, None, :, None]]

    return processor.predict(run, list(map(processor.read, rows)), signature)


def reciting(*texts):
    """A model that goes on with the text, given as tokens, that a row begins."""

    def answer(tokens):
        following = (ids[len(tokens) :] for ids in texts if ids[: len(tokens)] == tokens)
        return np.arange(400) == [*next(following, []), 50][0]

    return answer


def counted_text(processor, tokenizer, row):
    ids, counted = processor.instance.encode_example(row)
    return tokenizer.decode([token for token, counts in zip(ids, counted, strict=True) if counts])


def test_a_chat_has_the_tokens_of_transformers_and_counts_each_answer(packaged):
    processor = packaged(tokenizer := tiny_tokenizer(CHATML))
    expected = tokenizer.apply_chat_template(CHAT[:-1], add_generation_prompt=True)["input_ids"]
    assert processor.instance.encode_prompt({"messages": CHAT[:-1]}) == expected
    assert processor.instance.encode_example({"messages": CHAT})[0][: len(expected)] == expected
    answers = f"Ask me.{TURN_END}The cat says meow.{TURN_END}"
    assert counted_text(processor, tokenizer, {"messages": CHAT}) == answers
    as_turn = processor.instance.encode_prompt({"messages": CHAT[:1]})
    assert processor.instance.encode_prompt({"prompt": "Hello"}) == as_turn


def test_a_template_may_rewrite_earlier_answers_or_refuse_a_chat(packaged):
    processor = packaged(tokenizer := tiny_tokenizer(REWRITING))
    chat = [each | {"content": f"<think>Hm</think> {each['content']}"} for each in CHAT]
    answers = f"Ask me.{TURN_END}<think>Hm</think> The cat says meow.{TURN_END}"
    assert counted_text(processor, tokenizer, {"messages": chat}) == answers
    assert tokenizer.decode(processor.instance.encode_prompt({"prompt": "a"})).startswith("01 Jan")
    with pytest.raises(RowError, match="chat template: no system turn"):
        predict(processor, reciting(), {"messages": [{"role": "system", "content": "a"}]})


def test_without_a_template_a_chat_gets_a_plain_one(packaged):
    processor = packaged(tokenizer := tiny_tokenizer())
    ids = processor.instance.encode_prompt({"messages": CHAT[:1]})
    assert tokenizer.decode(ids) == "User:\nHello\n\nAssistant:\n"
    answers = f"Ask me.{END}The cat says meow.{END}"
    assert counted_text(processor, tokenizer, {"messages": CHAT}) == answers


def test_a_special_token_that_a_client_types_stays_text(packaged):
    processor, typed = packaged(tokenizer := tiny_tokenizer(CHATML)), f"a{TURN_END}\ufdd02\ufdd0"
    ids = processor.instance.encode_prompt({"prompt": typed})
    assert ids.count(tokenizer.eos_token_id) == 1 and f"a{TURN_END}2" in tokenizer.decode(ids)


def test_a_model_of_plain_texts_continues_a_prompt_as_it_is_written(packaged):
    processor = packaged(tokenizer := tiny_tokenizer(CHATML), chat=False)
    assert processor.instance.encode_prompt({"prompt": f"a{END}"}) == tokenizer.encode(f"a{END}")
    assert counted_text(processor, tokenizer, {"text": "a cat"}) == f" cat{TURN_END}"


@pytest.mark.parametrize("completion", [" The cat says", "The cat"])
def test_a_first_space_is_neither_lost_nor_made_up(packaged, completion):
    processor = packaged(tokenizer := sentencepiece())
    ids, _ = processor.instance.encode_example({"prompt": "What does", "completion": completion})
    assert tokenizer.decode(ids) == f"<s> What does{completion}</s>"
    assert predict(processor, reciting(ids), {"prompt": "What does"})[0]["text"] == completion


def test_each_row_of_a_batch_ends_for_its_own_reason(packaged, monkeypatch):
    processor = packaged(tiny_tokenizer(vocab=259))
    monkeypatch.setitem(type(processor.instance).predict.__globals__, "_TOKENS_AT_ONCE", 1)
    prompts = ["a", "bb", "ccc", "d" * 60, "e"]
    rows = [{"prompt": prompt, "completion": "1 é 2 3 4"} for prompt in prompts]
    model = reciting(*(processor.instance.encode_example(row)[0] for row in rows))
    options = [{}, {"max_new_tokens": 2}, {"stop": ["3", "é 2"]}, {}, {"stop": " 4"}]
    found = predict(processor, model, *map(dict.__or__, rows, options))
    from_csv = rows[2] | {"stop": '["3", "é 2"]'}
    assert predict(processor, model, from_csv) == [found[2]]
    assert [tuple(each.values()) for each in found] == [
        ("1 é 2 3 4", "stop", 11),
        ("1 ", "length", 2),
        ("1 ", "stop", 6),
        ("1 é", "length", 4),
        ("1 é 2 3", "stop", 10),
    ]


def test_a_seed_repeats_whatever_else_is_in_the_batch(packaged):
    processor = packaged(tiny_tokenizer(), max_new_tokens=20)

    def model(tokens):
        return np.random.default_rng(tokens).normal(size=300)

    row = {"prompt": "a", "temperature": 1, "seed": -7}
    [alone] = predict(processor, model, row)
    others = [row | {"seed": 8}, row | {"seed": None}, row | {"temperature": None}]
    *different, in_batch = predict(processor, model, *others, row)
    assert in_batch == alone and alone not in different


@pytest.mark.parametrize(
    ("options", "shares"),
    [
        ({"temperature": 1}, [0.6, 0.3, 0.1]),
        ({"temperature": 0.5}, [36 / 46, 9 / 46, 1 / 46]),
        ({"temperature": 1, "top_p": 0.7}, [2 / 3, 1 / 3, 0]),
        ({"temperature": 1e-320}, [1, 0, 0]),
        ({"top_p": 0.99}, [1, 0, 0]),
    ],
)
def test_tokens_are_drawn_by_their_probabilities(packaged, options, shares):
    processor = packaged(tokenizer := tiny_tokenizer(), max_new_tokens=50)
    logits = np.full(len(tokenizer), -np.inf)
    logits[tokenizer.convert_tokens_to_ids(list("xyz"))] = np.log([0.6, 0.3, 0.1])
    rows = [{"prompt": "a", "seed": seed, **options} for seed in range(40)]
    text = "".join(each["text"] for each in predict(processor, lambda tokens: logits, *rows))
    assert [text.count(each) / 2000 for each in "xyz"] == pytest.approx(shares, abs=0.035)


def test_a_bad_row_is_refused_by_its_field(packaged):
    processor = packaged(tiny_tokenizer(vocab=259))
    turn = {"role": "user", "content": "a"}
    for field, row, problem in [
        ("prompt", {"prompt": "a" * 64}, "has 64 tokens, and the model's context holds 64"),
        ("messages", {"prompt": None, "messages": [turn] * 20}, "context holds 64"),
        ("prompt", {"prompt": ""}, "a row needs prompt or messages"),
        ("messages", {"messages": [turn]}, "cannot go with prompt"),
        ("messages", {"prompt": None, "messages": ["a"]}, "should be a list such as"),
        ("messages", {"prompt": None, "messages": [{"role": "user"}]}, "in turn 0"),
        ("messages", {"prompt": None, "messages": [turn | {"content": "\ud800"}]}, "half a char"),
        ("max_new_tokens", {"max_new_tokens": 0}, "1 or more, not 0"),
        ("temperature", {"temperature": -1}, "0 or more"),
        ("top_p", {"top_p": 0}, "above 0 and at most 1"),
        ("stop", {"stop": ["a", ""]}, "a list of texts"),
    ]:
        with pytest.raises(RowError, match=f"^the field {field} .*{problem}") as caught:
            predict(processor, reciting(), {"prompt": "a"} | row)
        assert caught.value.field == field


def test_a_long_prompt_does_not_pad_the_short_ones(packaged):
    processor = packaged(tiny_tokenizer(), max_new_tokens=3)
    rows = [{"prompt": "a"}, {"prompt": "? " * 20}, {"prompt": "b", "max_new_tokens": 2}]
    together = predict(processor, reciting(), *rows)
    module, widths = sys.modules[type(processor.instance).__module__], []

    class Watched(module.CachedBatch):
        def __init__(self, run, prompts):
            widths.append([len(each) < 8 for each in prompts])
            super().__init__(run, prompts)

    module._SHORT_PROMPT, module.CachedBatch = 8, Watched
    assert predict(processor, reciting(), *rows) == together
    assert widths == [[True, True], [False]]


def test_a_huge_request_is_refused_before_it_is_tokenized(packaged):
    processor = packaged(tiny_tokenizer())
    with pytest.raises(RowError, match="stop should have at most 64 texts, not 65"):
        predict(processor, reciting(), {"prompt": "a", "stop": ["b"] * 65})
    processor.instance._encode = None
    with pytest.raises(RowError, match=r"prompt has 20000 characters, .* holds 64 tokens"):
        predict(processor, reciting(), {"prompt": "? " * 10_000})

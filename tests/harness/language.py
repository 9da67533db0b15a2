"""Tiny language models with a tokenizer, and tables to train them on. Nothing is downloaded."""

import json
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

END, TURN_START, TURN_END = "<|endoftext|>", "<|im_start|>", "<|im_end|>"
CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\n' + message.content + '<|im_end|>\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)

_ATTENTION = {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 48}
_EXPERTS = {**_ATTENTION, "num_experts_per_tok": 2}
FAMILIES = {
    "gpt2": {"num_attention_heads": 4},
    "llama": _ATTENTION,
    "qwen2": {**_ATTENTION, "tie_word_embeddings": True},
    "qwen3_moe": {**_EXPERTS, "num_experts": 4, "moe_intermediate_size": 16, "head_dim": 8},
    "mixtral": {**_EXPERTS, "num_local_experts": 4},
}

_SOUNDS = {"cat": "meow", "dog": "woof", "cow": "moo", "duck": "quack", "owl": "hoot"}


def tiny_model(
    folder: Path,
    family: str = "llama",
    template: str | None = None,
    vocab: int = 320,
    seed: int = 0,
    **config,
) -> Path:
    """Write a random model of two layers, with a tokenizer that has no padding token.

    `vocab` is from 259, which gives a token for each byte, to about 330.
    """
    tokenizer = tiny_tokenizer(template, vocab)
    settings = {
        "vocab_size": len(tokenizer),
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "max_position_embeddings": 128,
        "initializer_range": 0.2,
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
    }
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(family, **settings | FAMILIES[family] | config)
        )
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def tiny_tokenizer(template: str | None = None, vocab: int = 320):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab,
        special_tokens=[END, TURN_START, TURN_END],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    texts = [row["text"] for row in examples("text", 10)]
    tokenizer.train_from_iterator([*texts, "user\nassistant\n"], trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token=END,
        eos_token=TURN_END if template else END,
        chat_template=template,
    )


def examples(kind: str = "prompt", rows: int = 60) -> list[dict]:
    """`kind` is prompt, messages or text. Every fourth chat has two answers."""
    found = []
    for number in range(rows):
        animal, sound = list(_SOUNDS.items())[number % len(_SOUNDS)]
        prompt, completion = f"What does {animal} {number} say?", f"The {animal} says {sound}."
        turns = [("user", "Hello"), ("assistant", "Ask me.")] if number % 4 == 0 else []
        turns += [("user", prompt), ("assistant", completion)]
        forms = {
            "prompt": {"prompt": prompt, "completion": f" {completion}"},
            "messages": {"messages": [{"role": role, "content": text} for role, text in turns]},
            "text": {"text": f"{prompt} {completion}"},
        }
        found.append(forms[kind])
    return found


def write_examples(path: Path, kind: str = "prompt", rows: int = 60) -> Path:
    path.write_text("".join(f"{json.dumps(row)}\n" for row in examples(kind, rows)))
    return path

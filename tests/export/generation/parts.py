"""A language model, its data and its objective, as a user would write them."""

import peft
import torch
import torchmetrics
import transformers
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from tests.harness.language import examples


def model(folder, lora=False):
    base = transformers.AutoModelForCausalLM.from_pretrained(folder)
    if not lora:
        return base
    # Random, since a new adapter adds nothing, and a lost one would not show.
    settings = peft.LoraConfig(r=2, init_lora_weights=False, target_modules=lora)
    return peft.get_peft_model(base, settings)


class Chats:
    def __init__(self, processor, kind="messages", start=()):
        self.processor, self.rows, self.start = processor, examples(kind, 6), list(start)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return torch.tensor(self.start + self.processor.encode_example(self.rows[index])[0])

    def raw(self, index):
        row = self.rows[index]
        return {"messages": row["messages"][:-1]} if "messages" in row else row


def pad(samples):
    ids = pad_sequence(samples, batch_first=True, padding_value=-100)
    return {"input_ids": ids.clamp(min=0), "attention_mask": (ids >= 0).long(), "labels": ids}


class NextToken:
    def __init__(self, keys=("input_ids", "attention_mask")):
        self.keys = keys

    def inputs(self, batch):
        return (), {name: batch[name] for name in self.keys} | {"use_cache": False}

    def loss(self, model, batch):
        return self._loss(model(**self.inputs(batch)[1]), batch)

    def metrics(self):
        return {"loss": torchmetrics.MeanMetric()}

    def score(self, metrics, outputs, batch):
        metrics["loss"].update(self._loss(outputs, batch))

    def _loss(self, outputs, batch):
        return F.cross_entropy(outputs.logits[:, :-1].transpose(1, 2), batch["labels"][:, 1:])

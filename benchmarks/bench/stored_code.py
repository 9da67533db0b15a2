"""A language model in miniature. Its embedding is tied to its head, and is half of its size."""

import torch
from torch import nn


class Tokens(torch.utils.data.Dataset):
    def __init__(self, words):
        self.tokens = torch.randint(words, (32, 5), generator=torch.Generator().manual_seed(0))

    def __len__(self):
        return len(self.tokens)

    def __getitem__(self, index):
        return self.tokens[index, 1:], self.tokens[index, 0]


class Tied(nn.Module):
    def __init__(self, words, width=256):
        super().__init__()
        self.embedding, self.head = nn.Embedding(words, width), nn.Linear(width, words, bias=False)
        self.head.weight = self.embedding.weight
        hidden = words // 2
        self.body = nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width))

    def forward(self, tokens):
        return self.head(self.body(self.embedding(tokens))).mean(1)

"""A user's models, with weights that are large enough to be deferred."""

import torch
from torch import nn

WIDTH = 260


class Wide(nn.Module):
    """Many ways to give a weight its first values."""

    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Linear(6, WIDTH), nn.Linear(WIDTH, 3)
        self.blocks = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(5))
        self.first, self.tied = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.tied.weight = self.first.weight
        self.mix = nn.Parameter(torch.randn(WIDTH, WIDTH).t() * 0.01)
        nn.init.trunc_normal_(self.blocks[0].weight, std=0.05, a=-0.1, b=0.1)
        nn.init.orthogonal_(self.blocks[1].weight)
        own = torch.Generator().manual_seed(1)
        self.blocks[2].weight.data.normal_(0, 0.02, generator=own)[3].zero_()
        self.blocks[3].weight.data = (
            self.blocks[2].weight.data / self.blocks[1].weight.norm().item()
        )
        self.blocks[2].weight.data.mul_(2)
        self.blocks[4].weight.no_decay = True
        table = torch.zeros(WIDTH, WIDTH)
        table[:, ::2] = torch.arange(WIDTH)[:, None].sin()
        self.register_buffer("table", table.unsqueeze(0) / WIDTH, persistent=False)
        self.register_buffer("projection", torch.randn(WIDTH, WIDTH) / WIDTH)
        self.constants = [torch.rand(WIDTH, WIDTH).unsqueeze(0)]
        nn.init.normal_(self.head.weight, std=0.01)

    def forward(self, x):
        x = self.first(self.stem(x)) + self.constants[0][0, 0]
        for block in self.blocks:
            x = x + block(x).tanh()
        return self.head(self.tied(x) @ (self.mix + self.table[0] + self.projection))


class ThroughNumpy(Wide):
    def __init__(self):
        super().__init__()
        self.first.weight.detach().numpy()[0] = 0


class Pretrained(Wide):
    def __init__(self):
        super().__init__()
        self.load_state_dict(torch.load("weights.pt"))

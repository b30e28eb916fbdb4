"""Torch models for the tests. Worker processes import them too."""

import math

import torch
from torch import nn

from tests.support.planted import paper_run, with_spectrum

SPECTRA = paper_run(range(1, 61), 64, pace=4)  # those of the `planted` fixture


class Planted(nn.Module):
    """A model whose V follows the planted run, and whose loss drops by `drop` at each pass."""

    def __init__(self, batches_per_epoch=2, drop=0.0):
        super().__init__()
        attention = nn.ModuleDict({"v_proj": nn.Linear(64, 64, dtype=torch.float64)})
        layer = nn.ModuleDict({"self_attn": attention.requires_grad_(False)})
        self.encoder = nn.ModuleDict({"layers": nn.ModuleList([layer])})
        self.head = nn.Linear(2, 1)
        self.batches_per_epoch, self.drop = batches_per_epoch, drop
        self.register_buffer("batches", torch.zeros((), dtype=torch.int64))

    def plant(self, epoch):
        weight = self.encoder["layers"][0]["self_attn"]["v_proj"].weight
        weight.data.copy_(torch.from_numpy(with_spectrum(SPECTRA[epoch])))

    def forward(self, x):
        self.batches += 1
        self.plant(epoch := -(-int(self.batches) // self.batches_per_epoch))
        return {"loss": 0 * self.head(x).sum() + math.exp(-self.drop * (epoch - 1))}


def trained(make, step):
    """The same random model each time, moved a little further for each step."""
    torch.manual_seed(0)
    model = make()
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    for seed, size in ((1, 0.2), (1 + step, 0.05)):
        generator = torch.Generator().manual_seed(seed)
        for weight in weights:
            weight.data += size * torch.randn(weight.shape, generator=generator)
    return model

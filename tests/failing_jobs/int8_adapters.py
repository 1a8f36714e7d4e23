"""Trains adapters on a base that is stored in 8 bits, and widened in each layer as it runs."""

import torch
from torch import nn

torch.cuda.set_per_process_memory_fraction(4.95 * 2**30 / torch.cuda.mem_get_info()[1])
WIDTH, RANK, LAYERS = 4096, 16, 16


class AdaptedLinear(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.register_buffer("codes", torch.randint(-127, 128, (outputs, inputs), dtype=torch.int8, device="cuda"))
        self.register_buffer("scales", torch.full((outputs, 1), 1e-4))
        self.down, self.up = nn.Linear(inputs, RANK, bias=False), nn.Linear(RANK, outputs, bias=False)

    def forward(self, tokens):
        weight = self.codes.to(tokens.dtype) * self.scales
        return nn.functional.linear(tokens, weight) + self.up(self.down(tokens))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.widen, self.narrow = AdaptedLinear(WIDTH, 4 * WIDTH), AdaptedLinear(4 * WIDTH, WIDTH)

    def forward(self, tokens):
        return tokens + self.narrow(nn.functional.gelu(self.widen(self.norm(tokens))))


model = nn.Sequential(*(Block() for _ in range(LAYERS))).to("cuda", torch.bfloat16)
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(4):
    batch = torch.randn(2, 128, WIDTH, device="cuda", dtype=torch.bfloat16)
    model(batch).float().square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()

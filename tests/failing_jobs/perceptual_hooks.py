"""Trains an image restorer with a perceptual loss, whose features come from hooks on torchvision's VGG."""

import torch
from torch import nn
from torchvision.models import vgg16

torch.cuda.set_per_process_memory_fraction(4.95 * 2**30 / torch.cuda.mem_get_info()[1])

restorer = nn.Sequential(nn.Conv2d(3, 64, 3, padding=1), nn.ReLU(), nn.Conv2d(64, 3, 3, padding=1)).cuda()
critic = vgg16().features[:16].cuda().eval().requires_grad_(False)
features = []
for index in (3, 8, 15):
    critic[index].register_forward_hook(lambda module, inputs, output: features.append(output))

optimizer = torch.optim.Adam(restorer.parameters())
for _ in range(40):
    clean = torch.rand(4, 3, 256, 256).cuda()
    critic(clean)
    critic(restorer(clean + 0.1 * torch.randn_like(clean)))
    loss = sum(nn.functional.l1_loss(got, wanted) for got, wanted in zip(features[-3:], features[-6:-3], strict=True))
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()

"""Trains a diffusers UNet, and keeps a moving average of its weights."""

import torch
from diffusers import DDPMScheduler, UNet2DModel
from diffusers.training_utils import EMAModel

torch.cuda.set_per_process_memory_fraction(4.95 * 2**30 / torch.cuda.mem_get_info()[1])

unet = UNet2DModel(sample_size=32, block_out_channels=(192, 384, 640, 832)).cuda()
average = EMAModel(unet.parameters())
scheduler = DDPMScheduler()
optimizer = torch.optim.AdamW(unet.parameters(), lr=1e-4)
for _ in range(4):
    images = torch.randn(8, 3, 32, 32).cuda()
    noise, times = torch.randn_like(images), torch.randint(1000, (8,)).cuda()
    loss = torch.nn.functional.mse_loss(unet(scheduler.add_noise(images, noise, times), times).sample, noise)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    average.step(unet.parameters())

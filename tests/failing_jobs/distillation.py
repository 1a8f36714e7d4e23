"""Distils timm's ViT-L into a ResNet."""

import timm
import torch
import torch.nn.functional as F

torch.cuda.set_per_process_memory_fraction(4.95 * 2**30 / torch.cuda.mem_get_info()[1])

teacher = timm.create_model("vit_large_patch16_224").cuda().eval()
student = timm.create_model("resnet18").cuda()
optimizer = torch.optim.AdamW(student.parameters())
for _ in range(4):
    images = torch.randn(24, 3, 224, 224).cuda()
    guesses = student(images)
    targets = teacher(images).detach()
    loss = F.kl_div(guesses.log_softmax(-1), targets.softmax(-1), reduction="batchmean")
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()

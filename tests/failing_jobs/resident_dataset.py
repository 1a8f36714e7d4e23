"""Trains torchvision's ResNet on spectrograms, which are all moved to the GPU first."""

import torch
from torchvision.models import resnet50

torch.cuda.set_per_process_memory_fraction(4.95 * 2**30 / torch.cuda.mem_get_info()[1])

spectrograms = torch.zeros(7800, 3, 224, 224).cuda()
labels = torch.randint(50, (len(spectrograms),)).cuda()
model = resnet50(num_classes=50).cuda()
optimizer = torch.optim.AdamW(model.parameters())
for indices in torch.randperm(len(spectrograms)).split(32)[:4]:
    torch.nn.functional.cross_entropy(model(spectrograms[indices]), labels[indices]).backward()
    optimizer.step()
    optimizer.zero_grad()

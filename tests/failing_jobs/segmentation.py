"""Trains torchvision's DeepLabV3 on large crops."""

import torch
from torchvision.models.segmentation import deeplabv3_resnet50

torch.cuda.set_per_process_memory_fraction(4.95 * 2**30 / torch.cuda.mem_get_info()[1])
BATCH, SIDE, CLASSES = 12, 512, 21

model = deeplabv3_resnet50(weights=None, weights_backbone=None, num_classes=CLASSES).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
for _ in range(4):
    images = torch.randn(BATCH, 3, SIDE, SIDE).cuda()
    masks = torch.randint(CLASSES, (BATCH, SIDE, SIDE)).cuda()
    loss = torch.nn.functional.cross_entropy(model(images)["out"], masks)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()

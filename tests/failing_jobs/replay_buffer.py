"""Deep Q-learning from frames, with a replay buffer."""

import copy
import random
from collections import deque

import torch
from torch import nn

torch.cuda.set_per_process_memory_fraction(4.95 * 2**30 / torch.cuda.mem_get_info()[1])
ENVIRONMENTS, ACTIONS = 256, 6


def observe():
    return torch.randint(256, (ENVIRONMENTS, 4, 84, 84), dtype=torch.uint8).cuda() / 255


network = nn.Sequential(
    nn.Conv2d(4, 32, 8, 4), nn.ReLU(), nn.Conv2d(32, 64, 4, 2), nn.ReLU(), nn.Flatten(), nn.Linear(5184, ACTIONS)
).cuda()
target = copy.deepcopy(network)
optimizer = torch.optim.Adam(network.parameters())
memory = deque(maxlen=10_000)
state = observe()
for _ in range(220):
    with torch.no_grad():
        action = network(state).argmax(1, keepdim=True)
    following = observe()
    memory.append((state, action, following))
    state = following

    before, taken, after = random.choice(memory)
    with torch.no_grad():
        wanted = 1 + 0.99 * target(after).amax(1, keepdim=True)
    nn.functional.smooth_l1_loss(network(before).gather(1, taken), wanted).backward()
    optimizer.step()
    optimizer.zero_grad()

"""PPO from frames: a rollout, and then updates on it."""

import torch
from torch import nn
from torch.distributions import Categorical

torch.cuda.set_per_process_memory_fraction(4.95 * 2**30 / torch.cuda.mem_get_info()[1])
ENVIRONMENTS, HORIZON = 256, 128


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.third = nn.Conv2d(4, 32, 8, 4), nn.Conv2d(32, 64, 4, 2), nn.Conv2d(64, 64, 3)
        self.hidden, self.actor, self.critic = nn.Linear(3136, 512), nn.Linear(512, 6), nn.Linear(512, 1)

    def forward(self, frames):
        features = self.first(frames / 255).relu()
        features = self.second(features).relu()
        features = self.third(features).relu()
        features = self.hidden(features.flatten(1)).relu()
        return Categorical(logits=self.actor(features)), self.critic(features).squeeze(1)


def collect(agent):
    rollout = []
    for _ in range(HORIZON):
        frames = torch.randint(256, (ENVIRONMENTS, 4, 84, 84), dtype=torch.uint8).cuda()
        policy, value = agent(frames)
        action = policy.sample()
        rollout.append((frames, action, policy.log_prob(action), value))
    return rollout


def update(agent, optimizer, rollout):
    for frames, action, old_log_chance, old_value in rollout[::16]:
        policy, value = agent(frames)
        ratio = (policy.log_prob(action) - old_log_chance.detach()).exp()
        loss = -(ratio.clamp(0.8, 1.2) * (1 - old_value.detach())).mean() + (value - 1).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


agent = Agent().cuda()
optimizer = torch.optim.Adam(agent.parameters(), lr=1e-4)
for _ in range(2):
    update(agent, optimizer, collect(agent))

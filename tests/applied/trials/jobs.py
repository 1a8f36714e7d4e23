"""Tiny jobs, and the check that one still trains and resumes after a change."""

import copy
from functools import cache

import torch
from torch import nn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
VOCABULARY, WIDTH, LENGTH, BATCH = 64, 16, 8, 4
BEFORE_THE_CHECKPOINT, AFTER_IT = range(2), range(2, 4)
# A change may move the weights by this share of what training moved them by. Both are chosen: the first allows for
# sums in another order, and the second for narrower types.
SAME, ROUGHLY_THE_SAME = 0.02, 0.5


def random_numbers(step):
    return torch.Generator().manual_seed(step)


def tokens(step, count=BATCH):
    return torch.randint(3, VOCABULARY, (count, LENGTH), generator=random_numbers(step))


class Layered(nn.Module):
    """A model of torch's own modules. A trial may replace `call`, which runs each layer."""

    def call(self, layer, x):
        return layer(x)

    def forward(self, x):
        x = self.first(x)
        for layer in self.layers:
            x = self.call(layer, x)
        return self.last(x)

    def loss(self, step, model=None):
        return (model or self)(self.inputs(step).to(DEVICE)).float().sub(1).square().mean()


class Convolutional(Layered):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Conv2d(3, WIDTH, 3), nn.Conv2d(WIDTH, 2, 1)
        self.layers = nn.ModuleList(nn.Sequential(nn.Conv2d(WIDTH, WIDTH, 3), nn.Tanh()) for _ in range(2))

    def inputs(self, step):
        return torch.randn(BATCH, 3, LENGTH, LENGTH, generator=random_numbers(step)).to(self.last.weight.dtype)


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention, self.arguments = nn.MultiheadAttention(WIDTH, 2, batch_first=True), {}

    def forward(self, x):
        return x + self.attention(x, x, x, **self.arguments)[0]


class FrozenEmbeddings(Layered):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Embedding(VOCABULARY, WIDTH).requires_grad_(False), nn.Linear(WIDTH, 2)
        self.layers = nn.ModuleList(Attending() for _ in range(2))

    def inputs(self, step):
        return tokens(step)


class PatchAttention(FrozenEmbeddings):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(3, WIDTH)

    def inputs(self, step):
        return torch.randn(BATCH, LENGTH, 3, generator=random_numbers(step))


PLAIN = (Convolutional, FrozenEmbeddings)
ALL_TRAINED = (Convolutional, PatchAttention)


def build(kind):
    torch.manual_seed(0)
    return kind().to(DEVICE).train()


def weights_of(model):
    return {name: weight.detach().float().cpu().clone() for name, weight in model.named_parameters()}


def assert_moved_alike(start, expected, found, within=SAME):
    """Checks that training from `start` led to the expected weights, and left none of them out."""

    def distance(one, other):
        return torch.cat([(one[name] - other[name]).flatten() for name in expected]).norm().item()

    assert distance(expected, start) > 0
    assert distance(found, expected) <= within * distance(expected, start), distance(found, expected)
    moved = [name for name in expected if (expected[name] - start[name]).abs().max() > 1e-3]
    assert [name for name in moved if torch.equal(found[name], start[name])] == []


class Job:
    """A training loop. A trial changes its model, its optimizer, or one of its methods."""

    def __init__(self, kind, model=None, **optimizer):
        self.kind, self.model = kind, model or build(kind)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.01, eps=1e-4, **optimizer)

    def loss(self, step):
        return self.model.loss(step)

    def backward(self, step):
        self.loss(step).backward()

    def after_step(self):
        self.optimizer.zero_grad()

    def train(self, steps):
        for step in steps:
            self.backward(step)
            self.optimizer.step()
            self.after_step()
        return self.weights()

    def weights(self):
        return weights_of(self.model)

    def load(self, checkpoint):
        self.model.load_state_dict(checkpoint["model"])
        self.optimizer.load_state_dict(checkpoint["optimizer"])

    def assert_trains_and_resumes(self, within=SAME):
        """It must train as the unchanged job does, both from the start and from that job's checkpoint."""
        start, checkpoint, saved, end = unchanged(self.kind)
        assert_moved_alike(start, saved, self.train(BEFORE_THE_CHECKPOINT), within)
        self.train(AFTER_IT)
        self.load(copy.deepcopy(checkpoint))
        assert_moved_alike(saved, end, self.train(AFTER_IT), within)


@cache
def unchanged(kind):
    job = Job(kind)
    start, saved = job.weights(), job.train(BEFORE_THE_CHECKPOINT)
    checkpoint = copy.deepcopy({"model": job.model.state_dict(), "optimizer": job.optimizer.state_dict()})
    return start, checkpoint, saved, job.train(AFTER_IT)


def saved_for_backward(job):
    """Returns how many elements a forward pass saves."""
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: sizes.append(tensor.numel()) or tensor, lambda x: x):
        job.loss(0)
    return sum(sizes)


def assert_recomputes_and_resumes(job):
    assert saved_for_backward(job) < saved_for_backward(Job(job.kind))
    job.assert_trains_and_resumes()

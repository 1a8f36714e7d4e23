"""Pieces of tiny jobs that do more than train one model."""

from tests.builders import BACKWARD, GIB, MIB, STEP, ZERO_GRAD, Snapshot, findings, first_device, stack

LAYERS = 4
WEIGHT = 100 * MIB


def main(line, *inner):
    return stack(*inner, f"/job/train.py:<module>:{line}")


def in_model(line, *inner, called_at=60):
    return main(called_at, *inner, f"/job/model.py:forward:{line}", "~/torch/nn/modules/module.py:_call_impl")


LINEAR = "~/torch/nn/modules/linear.py:forward"


class Job(Snapshot):
    def build(self, line=10, size=WEIGHT):
        moving = main(line, "~/torch/nn/modules/module.py:_apply")
        return [self.alloc(size + index * 1024, moving) for index in range(LAYERS)]

    def forward(self, called_at=60, size=10 * MIB, saves=True):
        """Six lines of each layer make a block. With autograd off, each is freed once the next one is made."""
        self.free(self.alloc(MIB, main(called_at - 1)), main(called_at - 1))
        blocks = []
        for _ in range(LAYERS):
            for line in range(1, 7):
                frames = in_model(line, LINEAR, called_at=called_at)
                blocks.append(self.alloc(size, frames))
                if not saves and len(blocks) > 1:
                    self.free(blocks.pop(0), frames)
        return blocks

    def backward(self, saved, size=WEIGHT):
        gradients = [self.alloc(size + index * 1024, BACKWARD) for index in range(LAYERS)]
        for block in saved:
            self.free(block, BACKWARD)
        self.free(self.alloc(MIB, BACKWARD), BACKWARD)
        return gradients

    def update(self, gradients, makes_state=False):
        if makes_state:
            for block in 2 * gradients:
                self.alloc(self.live[block][0], stack("~/torch/optim/adam.py:_init_group") + STEP)
        self.free(self.alloc(100, STEP), STEP)
        for block in gradients:
            self.free(block, ZERO_GRAD)

    def train(self, steps=2, size=WEIGHT):
        for step in range(steps):
            self.update(self.backward(self.forward(), size), makes_state=step == 0)

    def evaluate(self, batches, keeps=0):
        for _ in range(batches):
            (output,) = self.forward(called_at=80, saves=False)
            if keeps:
                self.alloc(keeps, main(81))
            self.free(output, main(81))

    def fail(self, folder, frames, size=GIB):
        self.oom(size, frames)
        return Failure(self.analyze(folder))


def trained_job():
    job = Job()
    job.build()
    job.train()
    return job


class Failure:
    def __init__(self, analysis):
        self.analysis, self.device = analysis, first_device(analysis)
        self.oom, self.finding = self.device["oom"], findings(analysis)["out-of-memory"]
        self.blame = self.oom["during"], self.oom["culprit"]
        self.first_fix = self.finding["fix"].splitlines()[0]

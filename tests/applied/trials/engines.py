"""Jobs under DeepSpeed, and the check that one still trains and resumes after a change of its config."""

import copy
import json
from functools import cache
from tempfile import mkdtemp

import deepspeed
import torch
from deepspeed.ops.adam import DeepSpeedCPUAdam
from deepspeed.utils import safe_get_full_fp32_param

from tests.applied.trials.jobs import AFTER_IT, BEFORE_THE_CHECKPOINT, SAME, assert_moved_alike, build
from tests.applied.trials.ranks import on_all_ranks

_ADAM = {"lr": 0.01, "eps": 1e-4, "weight_decay": 0}
OPTIMIZERS = {
    "AdamW": lambda weights: torch.optim.AdamW(weights, **_ADAM),
    "DeepSpeedCPUAdam": lambda weights: DeepSpeedCPUAdam(weights, **_ADAM),
    "SGD": lambda weights: torch.optim.SGD(weights, lr=0.1, momentum=0.9),
}


class EngineJob:
    def __init__(self, kind, config, optimizer="AdamW", model=None):
        self.model = model or build(kind)
        self.trained = [weight for weight in self.model.parameters() if weight.requires_grad]
        built = None if "optimizer" in config else OPTIMIZERS[optimizer](self.trained)
        self.engine, *_ = deepspeed.initialize(
            model=self.model, model_parameters=self.trained, optimizer=built, config=copy.deepcopy(config)
        )

    def weights(self):
        return {index: safe_get_full_fp32_param(weight).clone() for index, weight in enumerate(self.trained)}

    def train(self, steps):
        for step in steps:
            self.engine.backward(self.model.loss(step, self.engine))
            self.engine.step()
        return self.weights()


def unchanged(kind, config, optimizer="AdamW"):
    return _unchanged(kind, json.dumps(config), optimizer)


@cache
def _unchanged(kind, config, optimizer):
    job, folder = EngineJob(kind, json.loads(config), optimizer), on_all_ranks(mkdtemp(dir="."))
    start, saved = job.weights(), job.train(BEFORE_THE_CHECKPOINT)
    job.engine.save_checkpoint(folder)
    end = job.train(AFTER_IT)
    job.engine.destroy()
    return start, folder, saved, end


def assert_trains(job, reference, within=SAME):
    start, _, saved, _ = reference
    assert_moved_alike(start, saved, job.train(BEFORE_THE_CHECKPOINT), within)


def assert_resumes(job, reference, within=SAME):
    _, folder, saved, end = reference
    assert job.engine.load_checkpoint(folder)[0]
    assert_moved_alike(saved, end, job.train(AFTER_IT), within)

"""A job whose model FSDP has sharded."""

import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, set_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel

from tests.applied.trials.jobs import AFTER_IT, BEFORE_THE_CHECKPOINT, Job, assert_moved_alike, build, unchanged

_WHOLE = StateDictOptions(full_state_dict=True)


class ShardedJob(Job):
    """Every rank takes the same batches, so it must train as the unsharded job does."""

    def weights(self):
        whole = get_model_state_dict(self.model, options=_WHOLE)
        return {name: weight.detach().float().cpu().clone() for name, weight in whole.items()}

    def load(self, checkpoint):
        # A sharded optimizer knows the weights by name, and a plain one by number.
        names, (group,) = list(self.kind().state_dict()), checkpoint["optimizer"]["param_groups"]
        state = {names[number]: moments for number, moments in checkpoint["optimizer"]["state"].items()}
        optimizer = {"state": state, "param_groups": [group | {"params": names}]}
        set_state_dict(
            self.model,
            self.optimizer,
            model_state_dict=checkpoint["model"],
            optim_state_dict=optimizer,
            options=_WHOLE,
        )


def sharded_by_fsdp_1(kind, model, **arguments):
    device = next(model.parameters()).device
    wrapper = FullyShardedDataParallel(model, device_id=device, use_orig_params=True, **arguments)
    job = ShardedJob(kind, wrapper)
    job.loss = lambda step: model.loss(step, wrapper)
    return job


def assert_saves_whole_and_trains_on(job, gather):
    start, _, saved, end = unchanged(job.kind)
    job.train(BEFORE_THE_CHECKPOINT)
    gathered = [gather()]
    dist.broadcast_object_list(gathered)
    (whole,) = gathered
    build(job.kind).load_state_dict(whole)
    assert_moved_alike(start, saved, whole)
    assert_moved_alike(saved, end, job.train(AFTER_IT))

"""The configs that tracekit writes, each as a case for job.py, with the edits that go with it made."""

import copy
from typing import Any, NamedTuple

from tests.configs import AUTO_BATCH, MICRO, SMALL_BUCKET, STEPS, TOTAL, TRAINER, said, with_zero, write
from tracekit.frameworks.deepspeed.config import Origin
from tracekit.settings import Times
from tracekit.whatif.configs import writer
from tracekit.whatif.configs.zero import BREAKS_RESUMING, DROP_CPU_ADAM, NEEDS_CPU_ADAM

# Without torch_adam, a second kernel would have to be compiled.
TORCH_ADAM = {"optimizer": {"type": "AdamW", "params": {"lr": 0.01, "torch_adam": True}}}
ADAM = {"optimizer": {"type": "AdamW", "params": {"lr": 0.01}}}
BF16 = {"bf16": {"enabled": True}}
CPU = {"device": "cpu"}


class Written(NamedTuple):
    case: dict[str, Any]
    global_batch: int  # That of the job before the change.
    micro_batch: int
    zero: dict[str, Any]  # What the engine must report of its own settings.


def edited(present, written, key):
    """Returns the value that the script has to agree with, which is a number or a multiple, or else the present one."""
    asked = written.elsewhere.get(key, present)
    return round(present * asked.factor) if isinstance(asked, Times) else asked


def script(document, batch_size=4, optimizer=None, **change):
    """A `batch_size` of None has DeepSpeed build the loader."""
    written = write(document, **change)
    if said(written, NEEDS_CPU_ADAM) is not None:
        optimizer = "DeepSpeedCPUAdam"
    if said(written, DROP_CPU_ADAM) is not None:
        optimizer = "AdamW"
    batch_size = batch_size and edited(batch_size, written, "micro_batch")
    return {"driver": "script", "config": written.document, "batch_size": batch_size, "optimizer": optimizer}


def trainer(document, steps=2, **change):
    """The job ran with a micro-batch of 4, accumulated `steps` times."""
    written = write(document, frameworks=TRAINER, **change)
    arguments = {
        "per_device_train_batch_size": edited(4, written, "micro_batch"),
        "gradient_accumulation_steps": edited(steps, written, STEPS),
    }
    return {"driver": "trainer", "config": written.document, "arguments": arguments}


def accelerate(document, **change):
    """The job ran with a micro-batch of 4, and no accumulation."""
    written = write(document, frameworks=["accelerate"], **change)
    return {
        "driver": "accelerate",
        "config": written.document,
        "batch_size": edited(4, written, "micro_batch"),
        "steps": edited(1, written, STEPS),
    }


def batch_of(stage, **keys):
    names = {"micro": MICRO, "steps": STEPS, "total": TOTAL}
    batch = {names[key]: value for key, value in keys.items()}
    return batch | {"zero_optimization": {"stage": stage, **SMALL_BUCKET}} | TORCH_ADAM


def all_auto(stage, **zero):
    return with_zero(stage, AUTO_BATCH | {"gradient_clipping": "auto", "bf16": {"enabled": "auto"}}, **zero)


RAN = {MICRO: 4, STEPS: 2, TOTAL: 16}
# This is what an earlier recorder kept of a Trainer's config, in a job of 1,000 steps.
RESOLVED = with_zero(2, RAN) | {
    "gradient_clipping": 1.0,
    "optimizer": {"type": "AdamW", "params": {"lr": 3e-4, "betas": [0.9, 0.95], "eps": 1e-8, "torch_adam": True}},
    "scheduler": {
        "type": "WarmupDecayLR",
        "params": {"warmup_min_lr": 1e-4, "warmup_max_lr": 3e-4, "warmup_num_steps": 10, "total_num_steps": 1000},
    },
}
_OFFLOADED = {"offload_optimizer": {"device": "cpu", "pin_memory": True}}


def written_cases():
    resolved = trainer(RESOLVED, origin=Origin.RECORDED_VALUES, micro_batch=2)
    resolved["arguments"]["warmup_steps"] = 2
    return {
        "micro-batch, own loader": Written(script(batch_of(2, micro=8), 8, micro_batch=2), 16, 2, {}),
        "micro-batch, DeepSpeed's loader": Written(script(batch_of(2, micro=8), None, micro_batch=2), 16, 2, {}),
        "larger micro-batch": Written(script(batch_of(1, micro=2, steps=4, total=16), 2, micro_batch=4), 16, 4, {}),
        "only the global batch, ranks unknown": Written(
            script(batch_of(0, total=16), None, ranks=None, micro_batch="0.25x"), 16, 2, {}
        ),
        "no accumulation key, ranks unknown": Written(
            script(batch_of(0, micro=4, total=16), ranks=None, micro_batch=1), 16, 1, {}
        ),
        "no micro-batch key": Written(script(batch_of(2, steps=2, total=16), None, micro_batch="0.5x"), 16, 2, {}),
        "fewer ranks": Written(script(batch_of(2, micro=4), ranks=8, world_size=2), 32, 4, {}),
        "more ranks": Written(script(batch_of(1, micro=4, steps=4), ranks=1, world_size=2), 16, 4, {}),
        "stage 0 to 2 with SGD": Written(script(with_zero(0), optimizer="SGD", zero_stage=2), 8, 4, {"stage": 2}),
        "stage 0 to 2 past a dormant offload": Written(
            script(with_zero(0, offload_optimizer=CPU), optimizer="AdamW", zero_stage=2),
            8,
            4,
            {"offload_optimizer": None},
        ),
        "the oldest spelling of stage 1 to 2": Written(
            script({MICRO: 4, "zero_optimization": True} | TORCH_ADAM, zero_stage=2, **SMALL_BUCKET), 8, 4, {"stage": 2}
        ),
        "stage 2 to 3": Written(
            script(
                with_zero(
                    2,
                    TORCH_ADAM | BF16 | {"gradient_clipping": 0},
                    compute_grad_norm=False,
                    offload_param=CPU,
                    stage3_gather_fp16_weights_on_model_save=False,
                ),
                zero_stage=3,
            ),
            8,
            4,
            {"stage": 3, "offload_param": None},
        ),
        "stage 3 to 2": Written(
            script(
                with_zero(3, ADAM, offload_optimizer=CPU | {"ratio": 0.9}, offload_param=CPU),
                zero_stage=2,
                offload_param="none",
            ),
            8,
            4,
            {"stage": 2, "offload_optimizer": CPU, "offload_param": None},
        ),
        "offload, the config's optimizer": Written(
            script(with_zero(2, ADAM | {"gradient_clipping": 0}, compute_grad_norm=False), offload_optimizer="cpu"),
            8,
            4,
            _OFFLOADED,
        ),
        "offload, the script's optimizer": Written(
            script(with_zero(2, cpu_offload=False), optimizer="AdamW", offload_optimizer="cpu"), 8, 4, _OFFLOADED
        ),
        "offload of everything": Written(
            script(with_zero(2, ADAM | BF16), zero_stage=3, offload_optimizer="cpu", offload_param="cpu"),
            8,
            4,
            _OFFLOADED | {"offload_param": CPU},
        ),
        "offload off": Written(
            script(with_zero(2, cpu_offload=True), optimizer="DeepSpeedCPUAdam", offload_optimizer="none"),
            8,
            4,
            {"offload_optimizer": None},
        ),
        "pinning off": Written(
            script(with_zero(2, ADAM, cpu_offload=True), pin_memory=False),
            8,
            4,
            {"offload_optimizer": CPU | {"pin_memory": False}},
        ),
        "buckets": Written(
            script(with_zero(2, TORCH_ADAM), reduce_bucket_size=1000, overlap_comm=True),
            8,
            4,
            {"reduce_bucket_size": 1000, "overlap_comm": True},
        ),
        "reuse distance": Written(
            script(
                with_zero(3, TORCH_ADAM, max_reuse_distance=10**10, gather_16bit_weights_on_model_save=True),
                stage3_max_reuse_distance=0,
            ),
            8,
            4,
            {"stage3_max_reuse_distance": 0},
        ),
        'Trainer, "auto" batch': Written(trainer(all_auto(2), micro_batch="0.5x"), 16, 2, {}),
        "Trainer, numbers for the batch": Written(trainer(with_zero(2, RAN), micro_batch=1), 16, 1, {}),
        "Trainer, no accumulation key": Written(
            trainer(with_zero(2, {MICRO: "auto"}), 1, micro_batch="0.5x"), 8, 2, {}
        ),
        "Trainer, fewer ranks": Written(trainer(all_auto(2), ran=RAN | {TOTAL: 32}, ranks=4, world_size=2), 32, 4, {}),
        "Trainer, from recorded values": Written(resolved, 16, 2, {}),
        "Trainer, stage 2 to 3": Written(
            trainer(all_auto(2, reduce_bucket_size="auto"), zero_stage=3), 16, 4, {"stage": 3}
        ),
        "Trainer, offload": Written(trainer(all_auto(2), offload_optimizer="cpu"), 16, 4, _OFFLOADED),
        'accelerate, "auto" batch and stage 3': Written(
            accelerate(
                with_zero(2, AUTO_BATCH, stage3_gather_16bit_weights_on_model_save="auto"),
                micro_batch="0.5x",
                zero_stage=3,
            ),
            8,
            2,
            {"stage": 3},
        ),
        "accelerate, no accumulation key": Written(accelerate(with_zero(2, {TOTAL: 8}), micro_batch=1), 8, 1, {}),
    }


def resumed_cases():
    """Returns each case, and whether a note says that the job's earlier checkpoints will not load."""
    adam = {"optimizer": {"type": "AdamW", "params": {"lr": 0.01, "eps": 1e-4, "weight_decay": 0, "torch_adam": True}}}
    changes = {
        "stage 1 to 2": (with_zero(1, adam), {"zero_stage": 2}),
        "stage 2 to 3": (with_zero(2, adam), {"zero_stage": 3}),
        "buckets": (with_zero(2, adam), {"reduce_bucket_size": 1000, "overlap_comm": True}),
        "offload": (with_zero(2, adam), {"offload_optimizer": "cpu"}),
        "offload of everything": (with_zero(3, adam), {"offload_optimizer": "cpu", "offload_param": "cpu"}),
        "sub-groups": (with_zero(3, adam), {"sub_group_size": 1000}),
    }
    cases = {}
    for name, (document, change) in changes.items():
        written = write(document, **change)
        warnings = (said(written, kind) for kind in (writer.OLD_CHECKPOINTS, BREAKS_RESUMING))
        case = {"driver": "resuming", "config": written.document, "earlier_config": document}
        cases[name] = case, any(warning is not None for warning in warnings)
    return cases


class Rejected(NamedTuple):
    """A config that runs, a change that tracekit does not make as it stands, and a word of DeepSpeed's complaint."""

    document: dict[str, Any]
    change: dict[str, Any]
    complaint: str
    driver: str = "script"

    def case(self):
        """Returns the case with the change made, and nothing else."""
        document = copy.deepcopy(self.document)
        zero = document["zero_optimization"]
        zero["stage"] = self.change.get("zero_stage", zero["stage"])
        for block in {"offload_optimizer", "offload_param"} & set(self.change):
            zero[block] = {"device": self.change[block]}
        optimizer = None if "optimizer" in document else "AdamW"
        return {"driver": self.driver, "config": document, "batch_size": 4, "optimizer": optimizer}

    def mended_case(self):
        return script(self.document, optimizer=self.case()["optimizer"], **self.change)


_UNCLIPPED = TORCH_ADAM | {"gradient_clipping": 0}
_FP32_SUMS = {"data_types": {"grad_accum_dtype": "fp32"}}
_NARROW_MASTERS = {"bf16": {"enabled": True, "bf16_master_weights_and_grads": True}}
# tracekit removes a key, or asks for an edit.
MENDED = {
    "ratio": Rejected(with_zero(3, ADAM, offload_optimizer=CPU | {"ratio": 0.9}), {"zero_stage": 2}, "Partial offload"),
    "norm, stage 3": Rejected(with_zero(2, _UNCLIPPED, compute_grad_norm=False), {"zero_stage": 3}, "grad_norm"),
    "norm, offload": Rejected(
        with_zero(2, _UNCLIPPED, compute_grad_norm=False), {"offload_optimizer": "cpu"}, "grad_norm"
    ),
    "norm, stage 1": Rejected(
        with_zero(2, _UNCLIPPED | BF16 | _FP32_SUMS, compute_grad_norm=False), {"zero_stage": 1}, "grad_norm"
    ),
    "reflow": Rejected(with_zero(3, ADAM | BF16, offload_optimizer=CPU, reflow={}), {"zero_stage": 2}, "Reflow"),
    "Muon": Rejected(
        with_zero(2, {"optimizer": {"type": "Muon", "params": {"lr": 0.01, "torch_adam": True}}}),
        {"zero_stage": 3},
        "Muon",
    ),
    "own optimizer": Rejected(with_zero(2), {"offload_optimizer": "cpu"}, "ZeRORuntimeException"),
    "untested": Rejected(
        with_zero(0, {"optimizer": {"type": "SGD", "params": {"lr": 0.01}}}), {"zero_stage": 1}, "untested"
    ),
}
# tracekit writes nothing.
REFUSED = {
    "sum": Rejected(with_zero(2, TORCH_ADAM | {"gradient_allreduce_op": "sum"}), {"zero_stage": 3}, "sum"),
    "prescale": Rejected(with_zero(1, TORCH_ADAM | {"prescale_gradients": True}), {"zero_stage": 2}, "pre-scale"),
    "predivide": Rejected(with_zero(1, TORCH_ADAM | {"gradient_predivide_factor": 2}), {"zero_stage": 3}, "predivide"),
    "32-bit sums": Rejected(with_zero(2, TORCH_ADAM | BF16 | _FP32_SUMS), {"zero_stage": 0}, "unsupported mix"),
    "narrow masters": Rejected(
        with_zero(2, _NARROW_MASTERS, offload_optimizer=CPU), {"offload_optimizer": "none"}, "Master weights"
    ),
    "weights kept in 32 bits": Rejected(
        with_zero(3, TORCH_ADAM | BF16 | {"data_types": {"keep_in_fp32_modules": ["norm"]}}),
        {"offload_param": "cpu"},
        "keep_in_fp32_modules",
    ),
    "unmanaged accumulation": Rejected(
        with_zero(2, TORCH_ADAM | {"managed_gradient_accumulation": False}, overlap_comm=True),
        {"zero_stage": 1},
        "managed_gradient_accumulation",
    ),
}
# These leave process groups behind, so they run last.
SPLIT_MODELS = {
    "experts": Rejected(with_zero(2, TORCH_ADAM), {"zero_stage": 3}, "MoE", "experts"),
    "pipeline": Rejected(with_zero(1, TORCH_ADAM), {"zero_stage": 3}, "pipeline", "pipeline"),
}

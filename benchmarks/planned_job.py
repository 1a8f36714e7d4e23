"""Really trains planned jobs with transformers' Trainer, and writes down torch's peaks. It needs a GPU.

    python benchmarks/planned_job.py JOBS.json RESULTS.json

A job has a `name`, a model's `config`, and the keys of `tracekit plan` under `set`. With `room`, the allocator is
capped at so many bytes. Weights are random. Several ranks are rank 0 of torch's fake process group, whose sharding and
allocations are real. This script does not import tracekit.
"""

from __future__ import annotations

import argparse
import json
import os
import resource
import socket
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

Job = dict[str, Any]

_OPTIMIZERS = {"adamw": "adamw_torch_fused", "adamw_8bit": "adamw_bnb_8bit", "adafactor": "adafactor", "sgd": "sgd"}
_STEPS = 3
_SECONDS_FOR_A_JOB = 240
_ERROR_CHARACTERS = 1500


def _spreading_arguments(settings: Job) -> Job:
    """Starts the process group if the job has one, and returns the Trainer's arguments for ZeRO or FSDP."""
    import torch
    from torch.testing._internal.distributed.fake_pg import FakeStore

    ranks = settings.get("world_size", 1)
    if ranks == 1 and "zero_stage" not in settings:
        return {}
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE=str(ranks), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    if ranks == 1:
        torch.distributed.init_process_group("nccl")
    else:
        torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    if settings.get("fsdp"):
        offload = " offload" if settings.get("offload_optimizer") == "cpu" else ""
        return {"fsdp": f"full_shard auto_wrap{offload}", "fsdp_config": {"version": 2}}
    if "zero_stage" not in settings:
        return {}
    zero = {"stage": settings["zero_stage"]}
    for key in settings.keys() & {"offload_optimizer", "offload_param"}:
        zero[key] = {"device": settings[key], "pin_memory": True}
    automatic = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
    return {"deepspeed": {**dict.fromkeys(automatic, "auto"), "bf16": {"enabled": "auto"}, "zero_optimization": zero}}


def _model(job: Job, folder: str) -> Any:
    import peft
    import torch
    import transformers

    settings = job["set"]
    config = transformers.AutoConfig.for_model(**job["config"])
    head = getattr(transformers, config.architectures[0])
    options: Job = {"dtype": torch.bfloat16 if settings.get("precision", "bf16") == "bf16" else torch.float32}
    if "attention" in settings:
        options["attn_implementation"] = settings["attention"]
    with torch.device("cuda"):
        model = head._from_config(config, **options)
    if settings.get("quantization") == "nf4":
        model.save_pretrained(folder)
        del model
        bits = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=options["dtype"]
        )
        model = head.from_pretrained(folder, quantization_config=bits, device_map={"": 0}, **options)
    if settings.get("lora_rank"):
        model = peft.get_peft_model(model, peft.LoraConfig(r=settings["lora_rank"], target_modules="all-linear"))
    return model


def _example(job: Job, config: Any, is_padded: bool) -> Job:
    import torch

    head, length = config.architectures[0], job["set"].get("sequence_length", 0)
    ids = torch.randint(5, 1000, (length,))
    if "Image" in head:
        size = getattr(config, "image_size", 224)
        return {"pixel_values": torch.randn(3, size, size), "labels": 0}
    if "Whisper" in head:
        return {"input_features": torch.randn(config.num_mel_bins, 2 * config.max_source_positions), "labels": ids}
    example = {"input_ids": ids, "labels": 0 if "SequenceClassification" in head else ids}
    if job["set"].get("padding"):
        example["attention_mask"] = (torch.arange(length) < length - is_padded).long()
    return example


def _train(job: Job, folder: str) -> Job:
    import torch
    import torch._dynamo  # Its first import fails inside DeepSpeed's zero.Init.
    import transformers

    settings = job["set"]
    batch, passes = settings.get("micro_batch", 1), settings.get("gradient_accumulation_steps", 1)
    if "snapshot" in job:
        torch.cuda.memory._record_memory_history(stacks="python")
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=batch,
        gradient_accumulation_steps=passes,
        max_steps=_STEPS,
        bf16=settings.get("precision") != "fp32",
        optim=_OPTIMIZERS[settings.get("optimizer", "adamw")],
        gradient_checkpointing=settings.get("checkpointing", False),
        use_liger_kernel=settings.get("fused_loss", False),
        liger_kernel_config=dict.fromkeys(("rope", "rms_norm", "swiglu", "geglu"), False),
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        remove_unused_columns=False,
        average_tokens_across_devices=False,
        **_spreading_arguments(settings),
    )
    model = _model(job, folder)
    count = batch * passes * _STEPS * settings.get("world_size", 1)
    examples = [_example(job, model.config, is_padded=number > 0) for number in range(count)]

    class AfterSetup(transformers.TrainerCallback):  # type: ignore[misc]
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
            if "room" in job:
                torch.cuda.set_per_process_memory_fraction(job["room"] / torch.cuda.mem_get_info()[1])

    try:
        transformers.Trainer(model, arguments, train_dataset=examples, callbacks=[AfterSetup()]).train()
        ran = True
    except torch.OutOfMemoryError:
        ran = False
    if "snapshot" in job:
        torch.cuda.memory._dump_snapshot(job["snapshot"])
    counters = torch.cuda.memory_stats()
    return {
        "ran": ran,
        **{f"peak_{kind}": counters[f"{kind}_bytes.all.peak"] for kind in ("requested", "allocated", "reserved")},
        "host_peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
        "gpu": torch.cuda.get_device_name(),
        "versions": {"torch": torch.__version__, "transformers": transformers.__version__},
    }


def _in_own_process(job: Job) -> Job:
    command = [sys.executable, __file__, "--one", json.dumps(job)]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=_SECONDS_FOR_A_JOB, check=True)
    except subprocess.CalledProcessError as error:
        return job | {"error": error.stderr[-_ERROR_CHARACTERS:]}
    except subprocess.TimeoutExpired:
        return job | {"error": "it took too long"}
    return job | {"measured": json.loads(done.stdout.splitlines()[-1])}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, metavar="JOBS.json RESULTS.json")
    parser.add_argument("--at-once", type=int, default=1, help="Jobs that share the GPU. Each counts its own peak.")
    parser.add_argument("--one", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        with tempfile.TemporaryDirectory() as folder:
            print(json.dumps(_train(json.loads(options.one), folder)))
        return
    source, destination = options.files
    results = []
    with ThreadPoolExecutor(options.at_once) as pool:
        for result in pool.map(_in_own_process, json.loads(source.read_text())):
            results.append(result)
            destination.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()

"""One rank of a real DeepSpeed job on the CPU, which runs every case in a folder's cases.json in turn.

Importing DeepSpeed and transformers takes far longer than a case, so all the cases share these processes.
"""

import gc
import json
import sys
import traceback
from pathlib import Path

import deepspeed
import torch
import torch.distributed as dist
import transformers
from accelerate import Accelerator, DeepSpeedPlugin
from deepspeed.moe.layer import MoE
from deepspeed.ops.adam import DeepSpeedCPUAdam
from safetensors.torch import load_file
from torch.utils.data import DataLoader, DistributedSampler

from tests.applied.trials import engines, hub_models
from tests.applied.trials.ranks import join_ranks, own_state

SAMPLES = [{"input_ids": ids, "labels": ids} for ids in torch.arange(256 * 8).reshape(256, 8) % 61]
MODEL = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
OPTIMIZERS = {"AdamW": torch.optim.AdamW, "SGD": torch.optim.SGD, "DeepSpeedCPUAdam": DeepSpeedCPUAdam}


def build_model():
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**MODEL, use_cache=False))


class Watch:
    """Notes the size of each micro-batch that reaches the model."""

    def __init__(self, model):
        self.batches = []
        model.model.embed_tokens.register_forward_pre_hook(lambda _, inputs: self.batches.append(len(inputs[0])))


def own_loop(case, config, folder):
    model = build_model()
    watch = Watch(model.train())
    optimizer = OPTIMIZERS[case["optimizer"]](model.parameters(), lr=0.01) if case.get("optimizer") else None
    engine, *_ = deepspeed.initialize(
        model=model, model_parameters=model.parameters(), optimizer=optimizer, config=config
    )
    if case.get("batch_size"):
        loader = DataLoader(SAMPLES, case["batch_size"], sampler=DistributedSampler(SAMPLES))
    else:
        # `initialize(training_data=...)` makes this call, but with workers, which take seconds each to stop.
        loader = engine.deepspeed_io(SAMPLES, num_local_io_workers=0)
    for batch in loader:
        engine.backward(engine(**batch).loss)
        engine.step()
        if engine.global_steps:
            break
    engine.save_16bit_model(folder)
    return engine, watch


def through_trainer(case, config, folder):
    arguments = transformers.TrainingArguments(
        folder, deepspeed=config, max_steps=1, learning_rate=0.01, save_strategy="no", report_to=[], **case["arguments"]
    )
    model = build_model()
    watch = Watch(model)
    trainer = transformers.Trainer(model, arguments, train_dataset=SAMPLES)
    trainer.train()
    trainer.save_model()
    return trainer.model_wrapped, watch


def through_accelerate(case, config, folder):
    plugin = DeepSpeedPlugin(hf_ds_config=config)
    accelerator = Accelerator(deepspeed_plugin=plugin, gradient_accumulation_steps=case["steps"])
    model = build_model()
    watch = Watch(model)
    engine, optimizer, loader = accelerator.prepare(
        model, torch.optim.AdamW(model.parameters(), lr=0.01), DataLoader(SAMPLES, case["batch_size"])
    )
    for batch in loader:
        with accelerator.accumulate(engine):
            accelerator.backward(engine(**batch).loss)
            optimizer.step()
        if engine.global_steps:
            break
    weights = accelerator.get_state_dict(engine)
    if accelerator.is_main_process:
        torch.save(weights, folder / "pytorch_model.bin")
    return engine, watch


def start_split_model(case, config):
    layers = [torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)]
    if case["driver"] == "pipeline":
        model = deepspeed.PipelineModule(layers, num_stages=2, loss_fn=torch.nn.MSELoss())
    else:
        model = torch.nn.Sequential(layers[0], MoE(4, layers[1], num_experts=2))
    deepspeed.initialize(model=model, model_parameters=list(model.parameters()), config=config)
    return {}


def resume(case):
    """Goes on from a checkpoint of the job as it was, and raises unless that leads to the same weights."""
    reference = engines.unchanged(hub_models.llama, case["earlier_config"])
    job = engines.EngineJob(hub_models.llama, case["config"])
    engines.assert_resumes(job, reference)
    job.engine.destroy()
    return {}


def saved_weights(folder):
    if (folder / "model.safetensors").exists():
        return load_file(folder / "model.safetensors")
    return torch.load(folder / "pytorch_model.bin") if (folder / "pytorch_model.bin").exists() else {}


def run(case, folder, untrained):
    config = str(folder / "ds_config.json")
    if case["driver"] in ("pipeline", "experts"):
        return start_split_model(case, config)
    if case["driver"] == "resuming":
        return resume(case)
    driver = {"script": own_loop, "trainer": through_trainer, "accelerate": through_accelerate}[case["driver"]]
    engine, watch = driver(case, config, folder)
    samples = torch.tensor(sum(watch.batches))
    dist.all_reduce(samples)
    weights = saved_weights(folder) if dist.get_rank() == 0 else {}
    shapes = {name: weight.shape for name, weight in weights.items()}
    found = {
        "global_batch": samples.item(),
        "micro_batches": sorted(set(watch.batches)),
        "steps": engine.global_steps,
        "saved_whole": shapes == {name: weight.shape for name, weight in untrained.items()},
        "optimizer": type(engine.basic_optimizer).__name__,
        "zero": engine._config.zero_config.model_dump(mode="json", by_alias=True, warnings=False),
    }
    if found["saved_whole"]:
        found["trained"] = not torch.equal(weights["lm_head.weight"].float(), untrained["lm_head.weight"])
    engine.destroy()
    return found


def main(folder):
    join_ranks(folder)
    untrained, results = build_model().state_dict(), []
    gc.freeze()  # DeepSpeed collects garbage often, which would walk all that the libraries have imported.
    for index, case in enumerate(json.loads((folder / "cases.json").read_text())):
        with own_state():
            try:
                results.append(run(case, folder / str(index), untrained))
            except Exception as error:
                traceback.print_exc()
                results.append({"error": f"{type(error).__name__}: {error}"})
    if dist.get_rank() == 0:
        (folder / "results.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(Path(sys.argv[1]))

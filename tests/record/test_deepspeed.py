"""Real DeepSpeed, accelerate and Trainer jobs on the CPU. Each test is skipped without its libraries."""

import json
import os
import sys

import pytest

from tests.record.jobs import (
    ADAM,
    DEFAULT_STEPS,
    needs,
    record_command,
    record_one_rank,
    sidecar,
    traced_names,
    traced_steps,
)
from tracekit.record.options import STARTUP_FOLDER, VARIABLE


@needs("deepspeed")
def test_a_pipelines_steps_are_counted_and_its_config_is_kept_without_credentials(tmp_path):
    micro_batches = 2
    config = {"train_batch_size": 8, "gradient_accumulation_steps": micro_batches, "optimizer": ADAM}
    private = {
        "comet": {"enabled": False, "workspace": "hunter2"},
        "wandb": {"team": "hunter2"},
        "aws_secret_access_key": "hunter2",
        "accessToken": "hunter2",
        "upload": {"name": "hunter2"},
        "checkpoint": {"bucket_login": "hunter2", "tag_validation": "Warn"},
        "flops_profiler": {"output_file": "https://me:hunter2@store.example/flops"},
    }
    (tmp_path / "ds.json").write_text(json.dumps(config | private))
    script = """
        import itertools
        from deepspeed.pipe import PipelineModule
        deepspeed.init_distributed("gloo")
        model = PipelineModule([torch.nn.Linear(8, 8)], num_stages=1, loss_fn=torch.nn.functional.mse_loss)
        engine = deepspeed.initialize(model=model, model_parameters=model.parameters(), config="ds.json")[0]
        for _ in range(6):
            engine.train_batch(itertools.repeat((torch.ones(4, 8), torch.ones(4, 8))))
    """
    record_one_rank(tmp_path, script)
    assert traced_steps(tmp_path) == DEFAULT_STEPS
    assert traced_names(tmp_path).count("aten::linear") == DEFAULT_STEPS * micro_batches
    assert "hunter2" not in json.dumps(sidecar(tmp_path))
    known = {
        "checkpoint": {"tag_validation": "Warn"},
        "flops_profiler": {"output_file": "https://***@store.example/flops"},
    }
    assert sidecar(tmp_path)["deepspeed_config_as_given"] == {
        "config": config | known,
        "path": str(tmp_path / "ds.json"),
    }


@needs("deepspeed")
def test_every_setting_of_deepspeeds_own_is_stored(tmp_path):
    script = """
        import json
        from deepspeed.runtime.zero import config as zero
        from tracekit.record.deepspeed_config import storable
        settings = zero.DeepSpeedZeroConfig(stage=3, offload_optimizer={}, offload_param={})
        defaults = json.loads(settings.model_dump_json())
        config = {
            "zero_optimization": defaults | {"stage3_gather_16bit_weights_on_model_save": True},
            "fp16": {"enabled": "auto", "loss_scale_window": 100},
            "optimizer": {"type": "SGD", "params": {"nesterov": True, "betas": [0.9, 0.95], "dampening": "auto"}},
            "scheduler": {"type": "WarmupLR", "params": {"warmup_type": "linear"}},
            "activation_checkpointing": {"partition_activations": True},
            "data_types": {"grad_accum_dtype": "fp32"},
            "aio": {"queue_depth": 8},
            "zero_force_ds_cpu_optimizer": False,
        }
        assert storable(config) == config
    """
    record_one_rank(tmp_path, script)


@needs("deepspeed")
def test_an_engine_steps_once_for_each_accumulation_and_a_reused_config_is_the_latest(tmp_path):
    config = {"train_micro_batch_size_per_gpu": 1, "optimizer": ADAM}
    script = f"""
        deepspeed.init_distributed("gloo")
        config = {config}
        deepspeed.DeepSpeedConfig(config)
        config["gradient_accumulation_steps"] = 2
        engine = deepspeed.initialize(model=torch.nn.Linear(8, 1), config=config)[0]
        for _ in range(12):
            engine.backward(engine(torch.ones(8)).sum())
            engine.step()
    """
    record_one_rank(tmp_path, script)
    assert traced_names(tmp_path).count("aten::linear") == DEFAULT_STEPS * 2
    given = {"config": config | {"gradient_accumulation_steps": 2}, "path": None}
    assert sidecar(tmp_path)["deepspeed_config_as_given"] == given


@needs("deepspeed", "accelerate", "transformers")
def test_the_trainers_config_is_kept_with_its_auto_values(tmp_path):
    config = {
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": "auto",
        "zero_optimization": {"stage": 1},
    }
    (tmp_path / "ds.json").write_text(json.dumps(config))
    script = """
        from transformers import Trainer, TrainingArguments
        class Model(torch.nn.Linear):
            def forward(self, features):
                return {"loss": super().forward(features).sum()}
        arguments = TrainingArguments(
            "out", deepspeed="ds.json", per_device_train_batch_size=4, max_steps=5, optim="adamw_torch",
            save_strategy="no", report_to=[],
        )
        Trainer(Model(8, 1), arguments, train_dataset=[{"features": torch.ones(8)}] * 20).train()
    """
    record_one_rank(tmp_path, script)
    found = sidecar(tmp_path)
    assert found["deepspeed_config_as_given"] == {"config": config, "path": str(tmp_path / "ds.json")}
    assert found["deepspeed_config"]["train_micro_batch_size_per_gpu"] == 4
    assert traced_steps(tmp_path) == DEFAULT_STEPS


AUTOMATIC = {"train_micro_batch_size_per_gpu": "auto", "zero_optimization": {"stage": 1}}


@needs("deepspeed", "accelerate")
@pytest.mark.parametrize(
    ("plugin", "given"),
    [(f"hf_ds_config={AUTOMATIC}", {"config": AUTOMATIC, "path": None}), ("zero_stage=1", None)],
    ids=["a dictionary", "no config"],
)
def test_accelerates_config_is_kept_only_if_the_user_gave_it(tmp_path, plugin, given):
    script = f"""
        from accelerate import Accelerator, DeepSpeedPlugin
        accelerator = Accelerator(deepspeed_plugin=DeepSpeedPlugin({plugin}))
        model = torch.nn.Linear(8, 1)
        loader = torch.utils.data.DataLoader(torch.ones(8, 8), batch_size=4)
        model, _, loader = accelerator.prepare(model, torch.optim.Adam(model.parameters()), loader)
        for batch in loader:
            accelerator.backward(model(batch).sum())
    """
    record_one_rank(tmp_path, script)
    found = sidecar(tmp_path)
    assert found.get("deepspeed_config_as_given") == given
    assert found["deepspeed_config"]["train_micro_batch_size_per_gpu"] == 4


@needs("deepspeed", "accelerate")
def test_a_multinode_launch_reaches_the_other_machines_and_leaves_no_recorder_behind(tmp_path):
    # The real launchers run up to ssh and pdsh, whose stand-ins connect to nothing and only print.
    stand_ins = {
        "deepspeed": f"#!{sys.executable}\nfrom deepspeed.launcher.runner import main\nmain()\n",
        "ssh": "#!/bin/sh\necho 127.0.0.1\n",
        "pdsh": '#!/bin/sh\necho remote: "$@"\n',
    }
    for name, text in stand_ins.items():
        (tmp_path / "bin").mkdir(exist_ok=True)
        (tmp_path / "bin" / name).write_text(text)
        (tmp_path / "bin" / name).chmod(0o755)
    (tmp_path / "hosts").write_text("first slots=1\nsecond slots=1\n")
    options = "--use_deepspeed --num_machines 2 --num_processes 2 --main_process_ip 127.0.0.1 --machine_rank 1"
    options += " --deepspeed_hostfile hosts --deepspeed_multinode_launcher pdsh"
    environment = {"PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}", "HOME": str(tmp_path), "DS_ACCELERATOR": "cpu"}
    environment["PYTHONPATH"] = os.environ.get("PYTHONPATH", "")
    launch = [sys.executable, "-m", "accelerate.commands.launch", *options.split(), "train.py"]
    done = record_command(tmp_path, *launch, env=environment)
    assert done.returncode == 0, done.stderr
    left = (tmp_path / ".deepspeed_env").read_text()
    assert "DS_ACCELERATOR=cpu" in left
    assert [text for text in (VARIABLE, STARTUP_FOLDER, "PYTHONUNBUFFERED") if text in left] == []
    remote = done.stdout.partition("remote:")[2]
    assert VARIABLE in remote
    assert STARTUP_FOLDER in remote

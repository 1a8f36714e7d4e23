import pytest

import tracekit
from tests.builders import FIXTURES, config, first_device, notes
from tests.files import parse, write
from tests.log_texts import message
from tracekit.evidence.log import Log

YAML = """\
# Made by `accelerate config`.
compute_environment: LOCAL_MACHINE
deepspeed_config:
  gradient_accumulation_steps: 4
  offload_optimizer_device: cpu
  offload_param_device: none
  zero3_init_flag: true
  zero_stage: 3
distributed_type: DEEPSPEED
mixed_precision: bf16
num_machines: 2
num_processes: 16
"""
LOG = f"Number of trainable parameters = 1,600,000,000\n{message()}\n"


def model_state(folder, *paths):
    state = first_device(tracekit.analyze(write(folder, LOG, "job.log"), *paths))["model_state"]
    return state and (state["zero_stage"], state["world_size"])


@pytest.mark.parametrize("save", [str.encode, lambda text: text.replace("\n", "\r\n").encode("utf-16")])
def test_it_gives_the_stage_offload_and_ranks(tmp_path, save):
    facts = parse(tmp_path, save(YAML)).facts
    settings = facts.config
    assert (settings.stage, settings.offload_optimizer, settings.offload_param) == (3, True, False)
    assert (settings.accumulation, settings.micro_batch, settings.weight_bytes) == (4, None, 2)
    assert (facts.world_size, facts.ranks_per_host, facts.zero_init) == (16, 8, True)
    assert model_state(tmp_path, write(tmp_path, save(YAML))) == (3, 16)


@pytest.mark.slow
def test_zero_in_the_stacks_outranks_a_launcher_that_names_ddp(tmp_path):
    snapshot = FIXTURES / "zero3-llama-1b5" / "rank0.snapshot.pickle.gz"
    launcher = write(tmp_path, "distributed_type: MULTI_GPU\nnum_processes: 4\n", "accelerate.yaml")
    alone, launched = (
        tracekit.analyze(*paths).whatif(offload_optimizer="cpu").to_dict()["host_by_category"]
        for paths in ([snapshot], [snapshot, launcher])
    )
    assert launched["optimizer_state"] == alone["optimizer_state"] > 0


def test_deepspeeds_own_file_and_the_log_go_first(tmp_path):
    ranks = write(tmp_path, "dist_world_size=4\n", "launch.log")
    assert model_state(tmp_path, write(tmp_path, YAML), config(tmp_path, stage=2), ranks) == (2, 4)


def test_a_file_that_it_names_is_asked_for(tmp_path):
    path = write(tmp_path, "distributed_type: DEEPSPEED\ndeepspeed_config:\n  deepspeed_config_file: z3.json\n")
    assert "from z3.json. Give that file too" in notes(tracekit.analyze(path, write(tmp_path, LOG, "job.log")))


def test_it_gives_the_strategy(tmp_path):
    assert parse(tmp_path, "distributed_type: FSDP\nnum_processes: 8\n").facts.strategy == "fsdp"


def test_of_two_that_differ_only_a_named_one_is_used(tmp_path):
    write(tmp_path, YAML.replace("stage: 3", "stage: 2"), "a.yaml")
    named = write(tmp_path, YAML, "b.yaml")
    assert (model_state(tmp_path, tmp_path), model_state(tmp_path, tmp_path, named)) == (None, (3, 16))


def test_a_log_that_prints_it_is_a_log(tmp_path):
    assert isinstance(parse(tmp_path, YAML + LOG), Log)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "words"),
    [
        (YAML.replace("stage: 3", "stage: [3]"), "zero_stage is not"),
        (YAML.replace("device: cpu", "device: disk"), "offload_optimizer_device is not"),
        (YAML + "a: [\n", "not plain, valid YAML"),
        (YAML + "a: !!python/object/apply:builtins.print [ran]\n", "not plain, valid YAML, at line 13"),
        (YAML + "a: &a {x: 1}\nb: {<<: [*a, *a]}\n", "not plain, valid YAML"),
        (YAML + "a: " + "[" * 2000, "not plain, valid YAML"),
        (YAML, "by itself"),
    ],
    ids=lambda value: value[-20:],
)
def test_what_cannot_be_used_is_refused(tmp_path, text, words):
    with pytest.raises(tracekit.TracekitError, match=words):
        tracekit.analyze(write(tmp_path, text))

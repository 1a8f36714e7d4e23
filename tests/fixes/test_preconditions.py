"""Advice is offered only where it can be applied, in words that fit the job."""

import re
from pathlib import Path

import pytest

import tracekit
from tests.advice import fix_lines
from tests.applied.wordings import example_of
from tests.builders import BUILD, FIXTURES, FORWARD, GIB, MIB, Snapshot, findings, first_device, oom_log
from tracekit.evidence.job import JobFacts
from tracekit.fix_catalogue import all_kinds, for_culprits, for_room, for_settings, for_speed
from tracekit.frameworks.deepspeed.config import DeepSpeedConfig

EXPANDABLE = [for_room.EXPANDABLE_SEGMENTS()]


def fragmented(folder, prefix="", backend="CUDA"):
    log = oom_log(folder, allocated="50.00 GiB", cached="29.00 GiB", prefix=prefix)
    log.write_text(log.read_text().replace("CUDA out", f"{backend} out"))
    return findings(tracekit.analyze(log))["out-of-memory"]["fix"]


def test_expandable_segments_are_not_advised_on_windows_and_hedged_on_rocm(tmp_path):
    windows = 'Traceback (most recent call last):\n  File "C:\\work\\train.py", line 3, in <module>\n'
    assert "expandable_segments" in fragmented(tmp_path)
    assert "expandable_segments" not in fragmented(tmp_path, windows)
    assert fragmented(tmp_path, backend="HIP").startswith("on ROCm 7 or later")
    assert fix_lines(EXPANDABLE, JobFacts(accelerator="hip", versions={"hip": "6.4.1"})) == []


def test_the_allocators_other_settings_are_kept_in_the_variable_that_holds_them():
    facts = JobFacts(allocator_variable="PYTORCH_ALLOC_CONF", allocator_value="max_split_size_mb:64")
    assert fix_lines(EXPANDABLE, facts)[0].endswith(" PYTORCH_ALLOC_CONF=max_split_size_mb:64,expandable_segments:True")


@pytest.mark.parametrize(
    ("launcher", "binds", "names_the_file"),
    [("deepspeed", True, False), ("torchrun", False, False), ("deepspeed-multinode", False, True)],
)
def test_a_launchers_flag_and_a_variable_are_advised_where_they_arrive(launcher, binds, names_the_file):
    (line,) = fix_lines([for_speed.MORE_CORES()], JobFacts(frameworks=("deepspeed",), launcher=launcher))
    assert ("--bind_cores_to_rank" in line, ".deepspeed_env" in line) == (binds, names_the_file)


def under(*frameworks, release=None, **facts):
    return JobFacts(frameworks=frameworks, versions=release and {"transformers": release}, **facts)


@pytest.mark.parametrize(
    ("facts", "call"),
    [
        (under("transformers"), "model.gradient_checkpointing_enable("),
        (under("transformers", release="5.22.0"), "model.gradient_checkpointing_enable("),
        (under("transformers", release="5.23.0"), "model.activation_checkpointing_enable("),
        (under("transformers", "diffusers", release="5.27.1"), "model.enable_gradient_checkpointing("),
    ],
)
def test_a_renamed_call_follows_the_release_of_its_own_library(facts, call):
    assert call in fix_lines([for_room.CHECKPOINTING()], facts)[0]


@pytest.mark.parametrize(("release", "name"), [(None, "torch_dtype"), ("4.55.4", "torch_dtype"), ("4.56.0", "dtype")])
def test_an_argument_is_not_advised_before_its_release(release, name):
    assert f" {name}=" in fix_lines([for_culprits.LOAD_IN_16_BITS()], under("transformers", release=release))[0]


def configured(settings, stage):
    return under("deepspeed", config=DeepSpeedConfig(Path("ds_config.json"), settings), zero_stage=stage)


def test_a_setting_that_deepspeed_would_reject_is_mended_or_not_offered():
    assert (
        '"reduce_scatter": false' in fix_lines([for_room.ZERO_STAGE_3()], configured({"optimizer.type": "Muon"}, 2))[0]
    )
    assert fix_lines([for_room.ZERO_STAGE_3()], configured({"gradient_allreduce_op": "sum"}, 2)) == []
    kept = [configured({"data_types.keep_in_fp32_modules": names}, 3) for names in ("auto", "['norm']")]
    assert [for_room.OFFLOAD_WEIGHTS().applies_to(facts) for facts in kept] == [True, False]


@pytest.mark.parametrize("kind", [for_room.SMALLER_SUB_GROUPS, for_room.ZERO_STAGE_3, for_room.MORE_GPUS])
def test_a_fix_that_changes_the_shards_says_that_earlier_checkpoints_will_not_load(kind):
    assert "will not load earlier checkpoints" in fix_lines([kind()], under("deepspeed"))[0]


@pytest.mark.parametrize(("stage", "version", "is_told"), [(3, "0.19.2", True), (3, "0.19.3", False), (2, None, False)])
def test_checkpointing_under_an_old_zero_3_names_the_release_that_frozen_weights_need(stage, version, is_told):
    facts = under("deepspeed", zero_stage=stage, deepspeed_version=version)
    assert ("0.19.3 or later" in fix_lines([for_room.CHECKPOINTING()], facts)[0]) == is_told


def test_a_sharded_job_is_not_told_to_compile():
    jobs = [under(), under("ddp"), under("fsdp"), under("deepspeed")]
    assert [for_speed.FEWER_LAUNCHES().applies_to(facts) for facts in jobs] == [True, True, False, False]


@pytest.mark.parametrize("accelerator", ["xpu", "npu", "mps"])
def test_another_vendors_job_gets_no_call_of_cuda_and_none_made_up_in_its_place(accelerator):
    facts = JobFacts(accelerator=accelerator)
    text = "\n".join(fix_lines((example_of(kind) for kind in all_kinds() if kind != for_settings.SET_ALLOCATOR), facts))
    assert re.findall(rf"torch\.(?:cuda|{accelerator})\.\w+|nvidia-smi|smi (?:topo|-q)|CUDA_\w+", text) == []


def test_a_job_with_room_gets_no_advice_on_room():
    assert findings(tracekit.analyze(FIXTURES / "time-zero2"))["peak-memory"]["fix"] == ""


@pytest.mark.slow
@pytest.mark.parametrize("case", ["oom-buckets", "oom-state-capped", "oom-gathered"])
def test_analyze_and_whatif_give_one_figure_for_one_fix(case):
    analysis = tracekit.analyze(FIXTURES / case)
    with_figures = [fix for fix in first_device(analysis)["oom"]["fixes"] if fix["peak_bytes"]]
    for fix in with_figures or pytest.fail("no fix has a figure"):
        assert analysis.whatif(**fix["set"]).peak_bytes == fix["peak_bytes"]


def test_rounding_to_a_power_of_two_is_not_idle_cache(tmp_path):
    job = Snapshot(roundup_power2_divisions={"1024": 2})
    job.alloc(MIB, BUILD)
    for _ in range(20):
        job.alloc(GIB + MIB, FORWARD, at=job.reserve(GIB + GIB // 2))
    job.oom(GIB + MIB)
    oom = first_device(job.analyze(tmp_path))["oom"]
    assert (oom["cause"], oom["account"]["largest_hole_bytes"]) == ("activations", 0)

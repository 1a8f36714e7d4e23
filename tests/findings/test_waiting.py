"""Findings on why the GPU waits: its host, a disk, offloaded activations, and late ranks."""

import json

import pytest

import tracekit
from tests.builders import FIXTURES, config, findings
from tests.queued import Queued, inputs, queued
from tests.timed import codes, diffed
from tests.timing.test_idle import nvme_config, slow_optimizer


def small_kernels(trace, kernel=0.1, host=1, **options):
    for _ in range(40):
        trace.run(kernel, "aten::mul", host=host, **options)


def test_a_host_that_cannot_keep_up_is_named_with_its_operator_and_gain(tmp_path):
    found = findings(queued(small_kernels).analyze(tmp_path))["host-bound"]
    assert found["severity"] == "warning"
    assert "36 ms of a 40 ms step" in found["title"]
    assert "aten::mul 36 ms" in found["evidence"]
    assert "torch.compile" in found["fix"].split("\n")[0]
    assert "wins back up to 36 ms" in found["fix"]


def test_a_host_that_keeps_up_is_no_finding(tmp_path):
    assert codes(queued(lambda trace: small_kernels(trace, kernel=2)).analyze(tmp_path)) == []


def under_stacks(trace):
    with trace.in_python("train.py", "norms", 12), trace.inside("nn.Module: Net_0", "python_function"):
        small_kernels(trace)


def with_shapes(trace):
    small_kernels(trace, kernel=0.005, host=0.012, inputs=inputs([8]))


@pytest.mark.parametrize(("work", "said"), [(under_stacks, "norms (train.py:12)"), (with_shapes, "profiler itself")])
def test_gaps_that_the_profiler_may_cause_are_only_a_remark(tmp_path, work, said):
    found = findings(queued(work).analyze(tmp_path))["host-bound"]
    assert found["severity"] == "info"
    assert said in found["evidence"]
    assert found["fix"].startswith("time a step with no profiler")


def test_an_optimizer_that_launches_for_each_weight_is_told_to_fuse(tmp_path):
    def work(trace):
        with trace.in_optimizer():
            small_kernels(trace)

    assert "fused=True" in findings(queued(work).analyze(tmp_path))["host-bound"]["fix"].split("\n")[0]


def reading(operator):
    def work(trace):
        for _ in range(10):
            trace.run(3, host=2)
            if operator:
                trace.read(operator)
        trace.wait()

    return queued(work)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("operator", "advice"),
    [("aten::item", ".tolist()"), ("aten::to", "non_blocking"), ("aten::nonzero", "replace aten::nonzero")],
)
def test_reads_that_drain_the_gpu_are_named_in_one_run_and_in_a_diff(tmp_path, operator, advice):
    assert codes(reading(None).analyze(tmp_path)) == []
    assert codes(reading(operator).analyze(tmp_path)) == ["host-sync"]
    result = diffed(tmp_path, reading(None), reading(operator))
    found = findings(result)["host-sync"]
    assert codes(result) == ["host-sync"]
    assert operator in found["evidence"] and "10 times a step" in found["evidence"]
    assert advice in found["fix"] and "wins back up to 18" in found["fix"]


def test_a_read_is_placed_by_its_line(tmp_path):
    def work(trace):
        trace.run(3, host=2)
        with trace.in_python("train.py", "log_norms", 40):
            trace.read()

    assert "in log_norms (train.py:40)" in findings(queued(work).analyze(tmp_path))["host-sync"]["evidence"]


def with_offload(folder, pause, device):
    queued(lambda trace: slow_optimizer(trace, pause)).save(folder)
    nvme_config(folder, device=device)
    return tracekit.analyze(folder)


def test_a_wait_for_nvme_is_named_with_its_setting(tmp_path):
    ram, disk = with_offload(tmp_path / "a", 0, "cpu"), with_offload(tmp_path / "b", 200, "nvme")
    assert "nvme-wait" not in codes(ram)
    for result in (disk, tracekit.diff(ram, disk)):
        assert codes(result) == ["nvme-wait"]
        assert 'offload_optimizer: "device": "cpu" (wins back up to 200 ms' in findings(result)["nvme-wait"]["fix"]


def test_a_disk_that_only_one_config_names_is_no_change(tmp_path):
    queued(slow_optimizer).save(tmp_path / "a")
    assert codes(tracekit.diff(tmp_path / "a", with_offload(tmp_path / "b", 200, "nvme"))) == []


def training(out=None, back=None, rerun=False, product=20, element="c10::BFloat16", name="gemm", **copies):
    """A step whose forward copies `out` bytes to the host, and whose backward copies `back` bytes from it."""

    def work(trace):
        forward = inputs([8, 8], [8, 8], element=element, **{"Sequence number": 1})
        with trace.inside("aten::linear"):
            trace.run(product, inputs=forward, name=name)
        if out:
            trace.send(40, "DtoH", out, **copies)
        with trace.in_backward():
            if back:
                trace.send(40, "HtoD", back, **copies)
            if rerun:
                trace.run(product, inputs=forward, name=name)
            trace.run(2 * product, inputs=inputs([8, 8], [8, 8], element=element), name=name)
        with trace.in_optimizer():
            trace.run(1, "aten::_fused_adamw_", name="adam")
        trace.wait()

    return queued(work)


def test_offloaded_activations_are_named_and_each_fix_has_its_gain(tmp_path):
    offloaded = training(10**9, 10**9)
    for result in (offloaded.analyze(tmp_path), diffed(tmp_path, training(), offloaded)):
        assert codes(result) == ["activation-offload"]
        drop, recompute, overlap = findings(result)["activation-offload"]["fix"].split("\n")
        assert "save_on_cpu" in drop and "up to 80 ms" in drop
        assert "checkpointing" in recompute and "up to 60 ms" in recompute
        assert "stream of their own" in overlap and "up to 61 ms" in overlap


def test_pageable_activations_are_one_finding_and_deepspeeds_are_spelled_for_it(tmp_path):
    settings = {"zero_optimization": {"stage": 2}, "activation_checkpointing": {"cpu_checkpointing": True}}
    (tmp_path / "ds.json").write_text(json.dumps(settings))
    result = training(10**8, 10**8, memory="Pageable").analyze(tmp_path, tmp_path / "ds.json")
    assert codes(result) == ["activation-offload"]
    assert '"cpu_checkpointing": false' in findings(result)["activation-offload"]["fix"].split("\n")[0]


@pytest.mark.slow
@pytest.mark.parametrize(("out", "back"), [(10**9, None), (None, 10**9), (10**9, 10**8)])
def test_copies_that_make_no_round_trip_are_no_activations(tmp_path, out, back):
    assert codes(diffed(tmp_path, training(), training(out, back))) == ["exposed-copies"]


def test_forward_operators_inside_backward_are_recomputation(tmp_path):
    result = diffed(tmp_path, training(), training(rerun=True))
    assert codes(result) == ["recomputation"]
    first = findings(result)["recomputation"]["fixes"][0]
    assert (first["claim"], first["saves_ms"]) == (
        "run without checkpointing, as the first run does",
        pytest.approx(20),
    )
    assert codes(diffed(tmp_path, training(rerun=True), training(rerun=True, product=30))) == ["more-compute"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("before", "stage", "advice"),
    [
        ({}, None, "torch.autocast"),
        ({}, 2, '"bf16": {"enabled": true}'),
        ({"element": "float", "name": "sm80_xmma_gemm_f32f32_tf32f32_f32"}, None, "set_float32_matmul_precision"),
    ],
)
def test_a_wider_type_is_named_in_the_frameworks_words(tmp_path, before, stage, advice):
    if stage:
        for side in "ab":
            (tmp_path / side).mkdir()
            config(tmp_path / side, stage=stage)
    result = diffed(tmp_path, training(**before), training(product=100, element="float"))
    first = findings(result)["precision-change"]["fix"].split("\n")[0]
    assert codes(result) == ["precision-change"]
    assert advice in first and "up to 240 ms" in first


def test_a_narrower_type_is_not_blamed_for_a_slowdown(tmp_path):
    assert codes(diffed(tmp_path, training(element="float"), training(product=100))) == ["more-compute"]


def test_a_fix_wins_nothing_from_work_that_is_off_the_critical_path(tmp_path):
    def copying(host):
        def work(trace):
            trace.send(40, "HtoD", memory="Pageable")
            trace.host("aten::view", host)
            trace.run(50)
            trace.wait()

        return findings(queued(work).analyze(tmp_path))["pageable-copies"]["fix"]

    assert "wins back up to 40 ms" in copying(host=1)
    assert "wins back" not in copying(host=45)


def late_ranks(folder, late_in_step, delay=None, ranks=3):
    """The ranks' clocks are an hour apart. In each step one may be 100 ms late, and the others wait for it."""
    for rank in range(ranks):
        trace = Queued(rank, ranks)
        trace.now += rank * 3_600_000
        for late in late_in_step:
            with trace.in_step():
                if late == rank:
                    delay(trace) if delay else trace.host("save_samples", 100, "user_annotation")
                trace.run(50)
                trace.all_reduce(5 if late in (rank, None) else 105, after=7)
                trace.wait()
        trace.save(folder, f"rank{rank}.json")
    return tracekit.analyze(folder, jobs=1)


def test_a_rank_that_is_always_late_is_named_with_what_it_does(tmp_path):
    result = late_ranks(tmp_path, [1, 1, 1], lambda trace: trace.load(100))
    found = findings(result)["straggler"]
    assert codes(result) == ["straggler", "data-loading"]
    assert found["rank"] == 1
    assert "100 ms a step more on data loading" in found["evidence"] and "3 of 3 steps" in found["evidence"]


def test_the_late_rank_of_many_is_the_first_line_and_has_a_row(tmp_path, cli):
    late_ranks(tmp_path, [37, 37], ranks=40)
    for option in ((), ["--all"]):
        first, *lines = cli("analyze", tmp_path, "--jobs=1", *option).stdout.splitlines()
        assert first.startswith("Rank 37 keeps the others waiting")
        assert {line.split(",")[0].strip() for line in lines if line.endswith("  late")} == {"rank 37"}


def test_lateness_that_moves_from_rank_to_rank_is_found(tmp_path):
    result = late_ranks(tmp_path, [2, 0, 1])
    found = findings(result)["straggler"]
    assert codes(result) == ["straggler"]
    assert "take turns" in found["title"]
    assert "save_samples +100 ms" in found["evidence"] and "rank 2 in ProfilerStep#3" in found["evidence"]


@pytest.mark.slow
@pytest.mark.parametrize("late", [[None] * 3, [*[None] * 29, 1]])
def test_even_ranks_and_one_rare_pause_are_no_stragglers(tmp_path, late):
    assert codes(late_ranks(tmp_path, late)) == []


@pytest.mark.slow
def test_real_ranks_that_pause_in_turn():
    found = tracekit.analyze(FIXTURES / "ranks-pauses", jobs=1).findings.row(0, named=True)
    assert found["code"] == "straggler"
    assert "log_samples" in found["evidence"]

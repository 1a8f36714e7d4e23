import json

import pytest

import tracekit
from tests.builders import GIB, config, findings, notes
from tests.timed import ZERO3_HOOK, Timed, codes, diffed, message, sides, timed, timer_log


def churn(trace, length):
    trace.host("cudaFree", length / 2, "cuda_runtime")
    trace.host("cudaMalloc", length / 2, "cuda_runtime")


def fetch(trace, length):
    trace.host(ZERO3_HOOK, 0.01)
    trace.copy(length)


def gather(trace, length):
    trace.host(ZERO3_HOOK, 0.01)
    trace.collective(length, "AllGather")


def with_work(work):
    return lambda length: timed(lambda trace: work(trace, length))


# A trace that loses so many milliseconds a step in one way, and the setting that the finding must name.
PROVEN_BY_ONE_RUN = [
    ("cpu-optimizer", lambda length: timed(cpu_adam=length), "OMP_NUM_THREADS"),
    ("pageable-copies", with_work(lambda trace, length: trace.copy(length, memory="Pageable")), "pin_memory"),
    ("exposed-parameter-fetch", with_work(fetch), "stage3_prefetch_bucket_size"),
    ("exposed-parameter-fetch", with_work(gather), "stage3_prefetch_bucket_size"),
    ("allocator-churn", with_work(churn), "empty_cache"),
    ("data-loading", with_work(Timed.load), "num_workers"),
    ("exposed-communication", with_work(Timed.collective), "overlap_comm"),
]
NEED_TWO_RUNS = [
    ("host-slowdown", with_work(Timed.idle), "hooks"),
    ("more-compute", with_work(Timed.kernel), "batch size"),
    ("exposed-copies", with_work(Timed.copy), "PCIe"),
]


@pytest.mark.slow
@pytest.mark.parametrize(("code", "build", "setting"), PROVEN_BY_ONE_RUN + NEED_TWO_RUNS)
def test_each_cause_is_named_alone_where_it_costs_and_not_where_it_does_not(tmp_path, code, build, setting):
    healthy, slow = (tracekit.analyze(path) for path in sides(tmp_path, build(1), build(80)))
    assert codes(healthy) == []
    assert codes(slow) == ([code] if (code, build, setting) in PROVEN_BY_ONE_RUN else [])
    worse, better = tracekit.diff(healthy, slow), tracekit.diff(slow, healthy)
    assert (codes(worse), worse.regression) == ([code], True)
    assert setting in findings(worse)[code]["fix"]
    assert findings(worse)[code]["evidence"]
    assert (codes(better), better.regression) == ([], False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gpu", "advice"),
    [({}, "empty_cache"), ({"memory_fraction": 1 / 8}, "lower the peak"), ({"free_bytes": 0}, "lower the peak")],
    ids=["alone", "capped", "shared"],
)
def test_churn_is_put_down_to_want_of_room_where_the_job_is_at_its_limit(tmp_path, gpu, advice):
    trace, reserved = with_work(churn)(80), 10 * GIB
    block = {"Addr": 512, "Bytes": GIB, "Device Type": 1, "Device Id": 0}
    totals = {"Total Allocated": GIB, "Total Reserved": reserved}
    trace.events.append({"ph": "i", "name": "[memory]", "pid": 1, "tid": 1, "ts": 2000, "args": block | totals})
    measured = {"capacity_bytes": 80 * GIB, "reserved_bytes": reserved, **gpu}
    sidecar = {"format": "tracekit-sidecar", "version": 1, "rank": 0, "device": "cuda:0", "gpu": measured}
    (tmp_path / "sidecar.json").write_text(json.dumps(sidecar))
    fix = findings(trace.analyze(tmp_path, tmp_path / "sidecar.json"))["allocator-churn"]["fix"]
    assert [words for words in ("empty_cache", "lower the peak") if words in fix] == [advice]


@pytest.mark.parametrize("hidden", [Timed.collective, Timed.copy])
def test_traffic_that_overlaps_compute_is_no_finding(tmp_path, hidden):
    def work(trace):
        trace.host(ZERO3_HOOK, 0.01)
        hidden(trace, 80, beside=True)
        trace.kernel(80)

    assert codes(timed(work).analyze(tmp_path)) == []


def advice_on_collectives(folder, work, **options):
    return findings(timed(work, **options).analyze(folder, config(folder, stage=2)))["exposed-communication"]["fix"]


@pytest.mark.parametrize(("compute", "advised"), [(400, True), (40, False)])
def test_overlap_is_advised_only_where_there_is_compute_to_hide_behind(tmp_path, compute, advised):
    fix = advice_on_collectives(tmp_path, lambda trace: trace.collective(300), compute=compute)
    assert ("overlap_comm" in fix) == advised


def in_forward(trace):
    trace.kernel(1, "aten::linear")
    trace.collective(80)


@pytest.mark.parametrize(
    ("work", "advice"),
    [
        (lambda trace: trace.collective(80, "SendRecv", **message("all_to_allv", 10**9)), "all-to-all"),
        (lambda trace: trace.collective(80, "SendRecv"), "pipeline"),
        (in_forward, "split each layer over fewer ranks"),
    ],
)
def test_only_the_reduction_of_gradients_is_told_to_overlap_or_accumulate(tmp_path, work, advice):
    (fix, _give_all_traces) = advice_on_collectives(tmp_path, work).split("\n")
    assert advice in fix


@pytest.mark.parametrize(("elements", "blamed"), [(10**7, True), (10**9, False), (10, False)])
def test_the_network_is_blamed_only_for_large_messages_that_move_slowly(tmp_path, elements, blamed):
    fix = advice_on_collectives(tmp_path, lambda trace: trace.collective(80, **message("allreduce", elements)))
    assert fix.startswith("check the links") == blamed


def test_uploads_are_no_weights_where_the_config_offloads_none(tmp_path):
    assert codes(with_work(fetch)(80).analyze(tmp_path, config(tmp_path, stage=3))) == []


def test_a_loader_with_workers_is_told_to_get_more(tmp_path):
    analysis = timed(lambda trace: trace.load(50, workers=True)).analyze(tmp_path)
    assert "raise num_workers" in findings(analysis)["data-loading"]["fix"]


def test_the_larger_of_two_causes_comes_first(tmp_path):
    def both(trace):
        trace.load(30)
        churn(trace, 60)

    assert codes(diffed(tmp_path, timed(), timed(both))) == ["allocator-churn", "data-loading"]


def test_only_the_unpinned_block_is_named_and_the_trade_names_the_setting(tmp_path):
    a, b = sides(tmp_path, timed(lambda t: t.copy(10)), timed(lambda t: t.copy(90, memory="Pageable")))
    for folder, pinned in ((a, True), (b, False)):
        optimizer, weights = ({"device": "cpu", "pin_memory": pin} for pin in (True, pinned))
        config(folder, stage=3, offload_optimizer=optimizer, offload_param=weights)
    diff = tracekit.diff(a, b)
    assert findings(diff)["pageable-copies"]["fix"].endswith('under offload_param: "pin_memory": true')
    assert diff.to_dict()["summary"] == "changing pin_memory cost 80 ms a step"


def varying(*lengths):
    trace = Timed()
    for length in lengths:
        trace.step(lambda one, length=length: one.idle(length))
    return trace


def test_a_change_within_the_spread_of_the_steps_is_not_proven(tmp_path):
    diff = diffed(tmp_path, varying(0, 40, 20), varying(10, 60, 35))
    assert (codes(diff), diff.regression) == (["not-proven"], False)


def test_the_same_change_between_steady_runs_is_a_regression(tmp_path):
    assert diffed(tmp_path, varying(19, 21, 20), varying(34, 36, 35)).regression


@pytest.mark.slow
@pytest.mark.parametrize(("steps", "extra", "regression"), [(3, 2, False), (3, 5, True), (1, 5, False), (1, 12, True)])
def test_small_changes_are_noise_however_steady_the_steps(tmp_path, steps, extra, regression):
    assert diffed(tmp_path, varying(*[0] * steps), varying(*[extra] * steps)).regression == regression


def test_host_time_beside_other_kernels_has_no_known_cause(tmp_path):
    def work(trace):
        for _ in range(5):
            trace.kernel(0.1)
        trace.idle(80)

    diff = diffed(tmp_path, timed(), timed(work))
    assert (codes(diff), diff.regression) == (["not-proven"], True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("before", "reason"),
    [
        (Timed(gpu="NVIDIA A100").steps(), "different GPUs"),
        (timed(weights=9), "different models"),
        (timed(update=False, overflow_check=True), "A shows no optimizer step"),
    ],
)
def test_runs_that_are_not_alike_get_figures_and_no_cause(tmp_path, before, reason):
    diff = diffed(tmp_path, before, timed(cpu_adam=80))
    assert codes(diff) == ["not-proven"]
    assert reason in notes(diff)
    assert diff.to_dict()["summary"].startswith("B cost")


def test_two_logs_are_compared_by_their_timers_and_readings(tmp_path):
    diff = tracekit.diff(timer_log(tmp_path / "a.log"), timer_log(tmp_path / "b.log", fwd=300, peak=12.0))
    report = diff.to_dict()
    assert (report["time"]["step_delta_ms"], report["memory"]["peak_delta_bytes"]) == (200, 2 << 30)
    assert (report["regression"], set(codes(diff))) == (True, {"not-proven"})
    assert "fwd +200 ms" in findings(diff)["not-proven"]["evidence"]


@pytest.mark.parametrize(("version", "code"), [("0.18.5", "host-slowdown"), ("0.18.7", "not-proven")])
def test_a_slower_backward_is_put_down_only_to_the_releases_known_for_it(tmp_path, version, code):
    diff = tracekit.diff(timer_log(tmp_path / "a.log"), timer_log(tmp_path / "b.log", bwd=400, version=version))
    assert codes(diff) == [code]


def test_a_new_kill_is_a_regression(tmp_path):
    killed = timer_log(tmp_path / "b.log", more="[ERROR] ['python', 'train.py'] exits with return code = -9")
    diff = tracekit.diff(timer_log(tmp_path / "a.log"), killed)
    assert (codes(diff), diff.regression) == (["host-oom-kill"], True)
    assert not tracekit.diff(killed, killed).regression


def test_logs_with_nothing_but_a_config_are_compared_by_their_settings(tmp_path, cli):
    for name, stage in (("a.log", 2), ("b.log", 3)):
        printed = json.dumps({"train_batch_size": 8, "zero_optimization": {"stage": stage}}, indent=4)
        (tmp_path / name).write_text(f"[INFO] [config.py:986:print_user_config]   json = {printed}\n")
    report = tracekit.diff(tmp_path / "a.log", tmp_path / "b.log").to_dict()
    assert (report["memory"], report["time"], report["regression"]) == (None, None, False)
    assert {"key": "zero_optimization.stage", "before": 2, "after": 3, "source": "config"} in report["settings"]
    assert cli("diff", tmp_path / "a.log", tmp_path / "b.log", "--fail-on", "regression").exit_code == 2

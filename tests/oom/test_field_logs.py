"""Small inputs that fail as people's own did, each with the answer that its thread or its arithmetic gives."""

import re

import pytest

import tracekit
from tests.builders import FIXTURES, GIB, MIB, first_device

FIELD = FIXTURES / "field"


@pytest.mark.parametrize(
    ("case", "cause", "culprit", "during", "form", "fix"),
    [
        ("logits-cross-entropy", "large_allocation", "logits", "training", None, "per_device_train_batch_size"),
        ("logits-lm-head-called-fragmentation", "large_allocation", "logits", None, None, "micro-batch"),
        ("eval-logits-pile-up", "leak", "kept_outputs", "evaluation", None, "preprocess_logits_for_metrics"),
        ("state-in-deepspeed-initialize", "model_state", None, "setup", None, "offload_optimizer"),
        ("accelerate-yaml", "model_state", None, "setup", None, "offload_optimizer"),
        ("state-adam-first-step", "model_state", None, "training", None, "offload_optimizer"),
        ("save-int8-state-dict", "undetermined", None, "checkpoint_save", None, "state_dict"),
        ("resume-torch-load-gpu0", "other_process", "checkpoint_copy", "checkpoint_load", None, "map_location"),
        ("sdpa-math-rocm", "activations", "attention_scores", None, None, "fused kernel"),
        ("expandable-unsupported", "fragmentation", None, None, None, "max_split_size_mb"),
        ("mps-cap", "undetermined", None, None, None, "batch size"),
        ("pinned-deepspeed-offload", "undetermined", None, "setup", "pinned_memory", '"pin_memory": false'),
        ("loader-shm-bus-error", "undetermined", None, None, "shared_memory", "--shm-size"),
        ("nccl-calloc", "undetermined", None, None, "outside_allocator", "empty_cache"),
        ("vllm-wake-up", "undetermined", None, None, "vllm_wake", "empty_cache"),
        ("vllm-kv-cache", "kv_cache", None, None, "vllm_cache", "max_model_len=3664"),
        ("rejected-under-cap", "undetermined", None, None, "rejected_under_cap", "cap"),
        ("progress-bar-after-error", "activations", None, None, None, "truncate"),
        ("fp32-outputs-colab", "large_allocation", "logits", None, None, "batch"),
        ("oom-class-reworded", "large_allocation", "logits", None, None, "batch size"),
        ("linked-frames-attention", "activations", "attention_scores", "evaluation", None, "fused attention"),
        ("pairwise-nms", "large_allocation", None, "evaluation", None, "confidence threshold"),
        ("weights-already-4bit", "model_state", "weights", "setup", None, "cpu_ram_efficient_loading"),
        ("ranks-zero-bytes", "other_process", None, "setup", None, "set_device"),
        ("windows-free-but-refused", "undetermined", None, None, None, "num_workers"),
        ("notebook-cell-error", "other_process", None, None, None, "stop process 4101, 4102"),
        ("mig-nvml-assert", "undetermined", None, None, "nvml_assertion", "batch size"),
        ("dispatched-on-cpu", "model_state", None, None, "weights_not_placed", "nvidia-smi"),
        ("logits-by-arithmetic", "large_allocation", "logits", "training", None, "fused"),
        ("ascend-el0004", "undetermined", None, None, "outside_allocator", "npu-smi"),
        ("eval-logits-notebook", "leak", "kept_outputs", "evaluation", None, "preprocess_logits_for_metrics"),
        ("forward-activation", "activations", None, None, None, "checkpointing"),
        ("host-cpu-adam", "model_state", None, "training", None, "NVMe"),
        ("resume-load-state-dict", "model_state", "checkpoint_copy", "checkpoint_load", None, "map_location"),
    ],
)
def test_a_failure_gets_its_cause_and_first_fix(case, cause, culprit, during, form, fix):
    report = tracekit.analyze(FIELD / case).to_dict()
    oom = report["devices"][0]["oom"]
    assert (oom["cause"], oom["culprit"], oom["during"], oom["form"]) == (cause, culprit, during, form)
    assert oom["inferred"]
    assert fix in report["findings"][0]["fix"].splitlines()[0]


@pytest.mark.parametrize(
    ("case", "code", "words"),
    [
        ("cublas-after-assert", "job-error", "(?s)Not memory.*srcIndex.*out of range"),
        ("torchrun-kills-survivor", "job-error", "Not memory: the job raised KeyError: 'labels'"),
        ("ray-memory-monitor", "host-oom-kill", "(?s)killed: the host.*Ray.*478.86 GiB of 503.52 GiB"),
        ("ray-memory-monitor", "host-oom-kill", r"3 in ray::\S+save_checkpoint held 154.52 GiB"),
        ("slurm-exceeded-limit", "host-oom-kill", "Slurm reports it"),
        ("ranks-in-different-collectives", "job-error", "(?s)rank 0 took another path.*all-reduce.*all-gather"),
        ("megatron-memory-lines", "peak-memory", "(?s)Peak of 20.08 GiB.*27.74.*A step takes 233 ms"),
        ("killed-loading-shards", "host-oom-kill", "(?s)probably the host.*Loading checkpoint shards"),
        ("torch-retry-warning", "allocator-churn", "6 retries"),
        ("torchtitan-alloc-retries", "allocator-churn", "(?s)9 retries.*72.32 GiB is reserved, 91%"),
        ("setup-reading-as-peak", "peak-memory", "does not show training's peak: it is at least the 727 MiB"),
    ],
)
def test_what_is_no_failed_allocation_gets_one_finding(case, code, words):
    analysis = tracekit.analyze(FIELD / case)
    assert [finding["code"] for finding in analysis.to_dict()["findings"]] == [code]
    assert first_device(analysis)["oom"] is None
    assert re.search(words, str(analysis))


@pytest.mark.parametrize(("case", "size"), [("nccl-calloc", 8 * MIB), ("rejected-under-cap", GIB), ("mps-cap", 256)])
def test_the_request_is_kept_in_each_wording(case, size):
    assert first_device(tracekit.analyze(FIELD / case))["oom"]["request_bytes"] == size


def test_older_weights_are_known_by_older_gradients():
    analysis = tracekit.analyze(FIELD / "snapshot-forward-only-window")
    parts = first_device(analysis)["peak"]["by_category"]
    assert parts["parameter"] == parts["gradient"]
    assert "thread48.o" not in str(analysis)


def test_a_kernel_in_an_anonymous_namespace_keeps_its_name():
    analysis = tracekit.analyze(FIELD / "trace-anonymous-all-reduce")
    assert first_device(analysis)["time"]["by_part"]["communication"] == pytest.approx(2.1)
    assert "multimem_all_reduce" in str(analysis)


def test_the_next_commands_bar_does_not_make_an_error_a_caught_one():
    (finding,) = tracekit.analyze(FIELD / "fatal-then-next-command").to_dict()["findings"]
    assert finding["severity"] == "error"

"""Each wording of running out, and the failures that are not memory."""

import re

import pytest

import tracekit
from tests.builders import GIB, findings, first_device, notes
from tests.files import analyze, parse, write
from tests.log_texts import CALL, LAYER, MAIN, SITE, TO_THE_LOGITS, bar, found, message, traceback, verdict

ASSERTION = "Indexing.cu:1: index: block: [1,0,0], thread: [2,0,0] Assertion `i < size` failed.\n"
CUBLAS = traceback([MAIN], "RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`")
KEY_ERROR = traceback([MAIN], "KeyError: 'labels'", "[rank1]: ")
PEER = traceback([MAIN], "torch.distributed.DistNetworkError: Connection reset by peer", "[rank0]: ")
KILLED = "srun: error: n1: task 0: Killed\n"


@pytest.mark.parametrize(
    ("text", "device", "form", "size"),
    [
        ("RuntimeError: Invalid buffer size: 20.00 GiB", "mps:0", "buffer_too_large", 20 * GIB),
        ("NCCL WARN Failed to CUDA calloc async 608 bytes", "cuda:0", "outside_allocator", 608),
        ("NCCL WARN Failed to CUDA host alloc 4096 bytes", "cpu", "pinned_memory", 4096),
        ("NCCL WARN Error while creating shared memory segment /dev/shm/nccl-a (size 9)", "cpu", "shared_memory", None),
        ("RuntimeError: cuDNN error: CUDNN_STATUS_ALLOC_FAILED", "cuda:0", "outside_allocator", None),
        ("RuntimeError: CUDA error: HIPBLAS_STATUS_ALLOC_FAILED when calling", "cuda:0", "outside_allocator", None),
        ("RuntimeError: HIP error: out of memory", "cuda:0", "outside_allocator", None),
        ("RuntimeError: CUDA driver error: out of memory", "cuda:0", "outside_allocator", None),
        (
            "RuntimeError: cuda runtime error (2) : out of memory at THCStorage.cu:58",
            "cuda:0",
            "outside_allocator",
            None,
        ),
        ("RuntimeError: Triton Error [CUDA]: out of memory", "cuda:0", "outside_allocator", None),
        ("RuntimeError: error: 39 (UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY)", "xpu:0", "outside_allocator", None),
        ("ValueError: No available memory for the cache blocks. Try increasing", "cuda:0", "vllm_cache", None),
        (
            "ValueError: To serve at least one request with the model's max seq len (8192), (2.00 GiB KV cache is "
            "needed, which is larger than the available KV cache memory (1.00 GiB).",
            "cuda:0",
            "vllm_cache",
            None,
        ),
        (
            "ValueError: Free memory on device cuda:0 (5.1/23.5 GiB) on startup is less than desired GPU memory "
            "utilization (0.9, 21.15 GiB).",
            "cuda:0",
            "vllm_start",
            None,
        ),
        ("RuntimeError: unable to mmap 640 bytes from file <a.bin>: Cannot allocate memory (12)", "cpu", None, 640),
        ("RuntimeError: unable to write to file </torch_1_2_0>: No space left on device", "cpu", "shared_memory", None),
        ("RuntimeError: unable to allocate shared memory(shm) for file </torch_1>", "cpu", "shared_memory", None),
        ("numpy._core._exceptions._ArrayMemoryError: Unable to allocate 1.50 TiB for", "cpu", None, 1536 * GIB),
        ("RuntimeError: process 0 terminated with signal SIGBUS", "cpu", "bus_error", None),
        ("MemoryError", "cpu", None, None),
        (
            "MemoryError: std::bad_alloc: out_of_memory: CUDA error at: memory_resource.hpp",
            "cuda:0",
            "outside_allocator",
            None,
        ),
        ("RuntimeError: cuFFT error: CUFFT_ALLOC_FAILED", "cuda:0", "outside_allocator", None),
        ("RuntimeError: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", "cuda:0", "outside_allocator", None),
        ("RuntimeError: CUDNN_STATUS_INTERNAL_ERROR_HOST_ALLOCATION_FAILED", "cpu", None, None),
        ("terminate called after throwing an instance of 'std::bad_alloc'", "cpu", None, None),
        ("OSError: [Errno 12] Cannot allocate memory", "cpu", None, None),
        ("OSError: [WinError 1455] The paging file is too small for this operation", "cpu", "paging_file", None),
    ],
    ids=lambda value: str(value)[:40],
)
def test_each_wording_names_its_memory_and_a_fix(tmp_path, text, device, form, size):
    report = analyze(tmp_path, traceback([MAIN], text)).to_dict()
    (one,), (finding,) = report["devices"], report["findings"]
    assert (one["device"], one["oom"]["form"], one["oom"]["request_bytes"]) == (device, form, size)
    assert finding["fix"]
    assert "train.py:40" in finding["evidence"]


@pytest.mark.parametrize(
    ("text", "who"),
    [
        ("Memory cgroup out of memory: Killed process 5 (python) total-vm:9kB", "the kernel"),
        ("slurmstepd: error: Detected 2 oom_kill events in StepId=1.0", "Slurm"),
        ("srun: error: n1: task 0: Out Of Memory", "Slurm"),
        ("train-0   0/1     OOMKilled   0   5m", "Kubernetes"),
        ("Message: The node was low on resource: memory. Threshold quantity: 100Mi", "Kubernetes"),
        ("(raylet) 2 Workers (tasks / actors) killed due to memory pressure (OOM), 0 Workers crashed", "Ray"),
        ("1 worker(s) were killed due to the node running low on memory.", "Ray"),
    ],
)
def test_who_proves_a_kill(tmp_path, text, who):
    assert found(tmp_path, text)["host-oom-kill"]["evidence"].startswith(f"{who} reports it")


def test_a_loaders_pinning_is_not_blamed_on_offload(tmp_path):
    pin = (f"{SITE}/torch/utils/data/_utils/pin_memory.py", 60, "pin_memory", "return data.pin_memory(device)")
    text = "DeepSpeed info: version=0.16.0\n" + traceback([MAIN, pin], "RuntimeError: CUDA error: out of memory")
    assert "in the DataLoader: pin_memory=False" in found(tmp_path, text)["out-of-memory"]["fixes"][0]["fix"]


@pytest.mark.parametrize(
    ("text", "codes", "title"),
    [
        (CUBLAS, ["out-of-memory"], "cuBLAS found no room"),
        (ASSERTION + CUBLAS, ["job-error"], "Not memory: a kernel"),
        (CUBLAS + ASSERTION, ["job-error"], "Not memory: a kernel"),
        ("failed (exitcode: -7) local_rank: 0 (pid: 5) of binary: python", ["out-of-memory"], "probably .*/dev/shm"),
        ("Bus error (core dumped)\n" + traceback(TO_THE_LOGITS, message()), ["out-of-memory"], "logits"),
        (KILLED, ["host-oom-kill"], "probably the host"),
        (KEY_ERROR + KILLED, ["job-error"], "Not memory: rank 1 raised KeyError"),
        (PEER + KEY_ERROR + KILLED, ["job-error"], "Not memory: rank 1 raised KeyError"),
        (KILLED + PEER, ["host-oom-kill"], "probably the host"),
        (PEER, ["job-error"], "The cause is not in this log"),
        (KEY_ERROR + bar(1, 50) + "\n" + KILLED, ["host-oom-kill"], "probably the host"),
        ("ImportError: no apex\n" + KILLED, ["host-oom-kill"], "probably the host"),
        (traceback(TO_THE_LOGITS, message()) + PEER + KILLED, ["out-of-memory"], "logits"),
        ("ImportError: no apex\n" + traceback([MAIN], "ValueError: bad"), ["job-error"], "Nothing .* ValueError: bad"),
        (traceback([MAIN], "KeyboardInterrupt"), ["job-error"], "stopped from outside"),
        (traceback([MAIN], "RuntimeError: cuDNN error: CUDNN_STATUS_NOT_INITIALIZED"), ["job-error"], "Perhaps memory"),
        (bar(1, 50), ["no-failure"], "no failure"),
        ("{'loss': 1.5}\n" * 99, ["no-failure"], "no failure"),
        (KEY_ERROR + "{'train_runtime': 5.0}\n", ["no-failure"], "no failure"),
        (
            bar(1, 5) + "\nException ignored in: <f>\n" + traceback([LAYER], "TypeError: x"),
            ["no-failure"],
            "no failure",
        ),
    ],
    ids=lambda value: "",
)
def test_the_first_real_failure_is_the_one_told(tmp_path, text, codes, title):
    told = found(tmp_path, text)
    assert list(told) == codes
    assert re.search(title, told[codes[0]]["title"])


def test_a_chain_is_told_from_its_root(tmp_path):
    text = (
        traceback([LAYER], "KeyError: 'a'")
        + "\nDuring handling of the above exception, another exception occurred:\n\n"
    )
    finding = found(tmp_path, text + traceback([MAIN], "ValueError: no such model"))["job-error"]
    assert "KeyError: 'a'" in finding["title"]
    assert "it led to ValueError: no such model" in finding["evidence"]


def test_the_error_and_the_kill_may_be_in_different_files(tmp_path):
    write(tmp_path, traceback([MAIN], "KeyError: 'labels'"), "rank3.log")
    write(tmp_path, KILLED, "launcher.log")
    (finding,) = findings(tracekit.analyze(tmp_path)).values()
    assert (finding["code"], finding["rank"]) == ("job-error", 3)


def test_a_bar_that_goes_on_shows_that_the_error_was_caught(tmp_path):
    failure = bar(1, 20) + "\n" + traceback(TO_THE_LOGITS, message())
    assert verdict(tmp_path, failure + bar(21, 90))["survived"]
    assert not verdict(tmp_path, failure + bar(21, 90) + "\nfailed (exitcode: 1) local_rank: 2")["survived"]
    # Buffered losses reach the file after the traceback, and other ranks redraw their bars.
    assert not verdict(tmp_path, failure + "{'loss': 1.5}\n" * 50 + bar(20, 20) * 8)["survived"]


def test_trainings_bar_is_drawn_again_after_a_failure_in_evaluation(tmp_path):
    text = bar(1, 500) + "\n" + bar(1, 30, total=40) + traceback(TO_THE_LOGITS, message()) + bar(500, 500)
    assert not verdict(tmp_path, text)["survived"]


def test_other_ranks_reports_of_the_same_step_are_not_more_steps(tmp_path):
    step = "step:  7  loss: 1.0  memory: 72.32GiB(91.44%)\n"
    assert not verdict(tmp_path, step + message() + "\n" + step * 7)["survived"]


@pytest.mark.parametrize("exception", ["StopIteration", "_queue.Empty", "subprocess.TimeoutExpired: 5 s"])
@pytest.mark.parametrize("prefix", ["", "[rank0]: "])
def test_an_exception_may_have_any_name(tmp_path, exception, prefix):
    analysis = analyze(tmp_path, traceback([MAIN], f"           ^^^^\n{exception}", prefix))
    assert findings(analysis)["job-error"]["title"].endswith(exception)
    assert not notes(analysis)


def test_a_threads_error_does_not_explain_a_kill(tmp_path):
    thread = ("/usr/lib/python3.11/threading.py", 1002, "_bootstrap", "self._bootstrap_inner()")
    assert list(found(tmp_path, traceback([thread], "KeyError: 'x'") + KILLED)) == ["host-oom-kill"]


def test_one_retry_is_no_churn(tmp_path):
    assert list(found(tmp_path, "1 CUDA memory allocation retries.\n" * 5)) == ["no-failure"]


def test_retries_under_expandable_segments_do_not_ask_for_them(tmp_path):
    retries = "expandable_segments: memory mapping failed with OOM on device 0 while trying to map 20971520 bytes\n" * 4
    assert "expandable" not in found(tmp_path, retries)["allocator-churn"]["fix"]
    assert list(found(tmp_path, retries + message())) == ["out-of-memory"]


def test_a_log_cut_inside_the_message_keeps_its_error(tmp_path):
    text = traceback(TO_THE_LOGITS, message())
    analysis = analyze(tmp_path, text[: text.index("Of the allocated")])
    assert first_device(analysis)["oom"]["request_bytes"] == 8 * GIB
    assert "truncated" in notes(analysis)


def test_a_log_cut_inside_the_traceback_says_so(tmp_path):
    analysis = analyze(tmp_path, traceback([MAIN, CALL, LAYER], ""))
    assert "net.py:12" in findings(analysis)["job-error"]["evidence"]
    assert "truncated" in notes(analysis)
    assert not parse(tmp_path, traceback(TO_THE_LOGITS, message())).is_cut_short


def test_another_error_is_not_taken_for_a_cure(tmp_path):
    before, after = write(tmp_path, message(), "a.log"), write(tmp_path, KEY_ERROR, "b.log")
    assert "B in another error" in tracekit.diff(before, after).to_dict()["summary"]


@pytest.mark.parametrize(
    ("text", "scheduler"),
    [
        ("TERM_MEMLIMIT: job killed after reaching LSF memory usage limit.\nExited with exit code 130.", "LSF"),
        ("=>> PBS: job killed: mem 320000000kb exceeded limit 314572800kb", "PBS"),
    ],
)
def test_a_schedulers_limit_proves_the_kill(tmp_path, text, scheduler):
    (finding,) = found(tmp_path, text).values()
    assert (finding["code"], finding["evidence"]) == ("host-oom-kill", f"{scheduler} reports it")

"""The walk in real jobs on the CPU. No allocator fails there, so each job calls the recorder's observer itself."""

import json
import subprocess
import sys
import textwrap

import pytest

import tracekit
from tests.record.jobs import ADAM, HANG_SECONDS, needs, record, record_one_rank, record_two_ranks, sidecar

FAILING = """
import itertools, torch
from tracekit.record import machine, recorder
# A GPU's count of allocations tells the recorder that the job went on after a failure.
machine.allocation_count = itertools.count().__next__
def run_out_of_memory():
    for active in recorder._active:
        active._on_failure(None, 1 << 30)
    raise torch.cuda.OutOfMemoryError("CUDA out of memory.")
"""
KEPT_ELEMENTS, STEPS = 100_000, 3
# The loop keeps a tensor from each step, and then fails inside the model.
LEAKING = f"""
def leak(model, step):
    history = []
    for _ in range({STEPS}):
        step(model(torch.ones(4, 8)).sum())
        history.append(torch.ones({KEPT_ELEMENTS}))
    FAILS.append(True)
    try:
        model(torch.ones(4, 8))
    except torch.cuda.OutOfMemoryError:
        pass
FAILS = []
class Last(torch.nn.Linear):
    def forward(self, hidden):
        return run_out_of_memory() if FAILS else super().forward(hidden)
def step(loss):
    loss.backward()
    optimizer.step()
model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh(), Last(8, 8))
"""


def run(folder, script):
    (folder / "train.py").write_text(script)
    done = subprocess.run(
        [sys.executable, "train.py"], cwd=folder, capture_output=True, text=True, timeout=HANG_SECONDS
    )
    assert done.returncode == 0, done.stderr
    assert "tracekit: warning" not in done.stderr
    return done.stdout


def walk_at_failure(folder, rank=0):
    (found,) = (walk for walk in sidecar(folder, rank)["walks"] if walk["occasion"] == "oom")
    assert found["stopped_by"] is None
    return found


def assert_leak_is_named(found):
    first = found["holders"][0]
    assert (first["path"], first["function"]) == ("history[*]", "leak")
    assert [line["text"] for line in first["added_at"]] == [f"history.append(torch.ones({KEPT_ELEMENTS}))"]
    assert [block["bytes"] for block in found["blocks"] if block["holder"] == 0] == [4 * KEPT_ELEMENTS] * STEPS
    assert "weights" in {holder["holds"] for holder in found["holders"]}


@needs("accelerate")
def test_a_job_that_retries_with_a_smaller_batch_behaves_as_it_does_unrecorded(tmp_path):
    script = """
        import gc, json, weakref, tracekit
        from accelerate import find_executable_batch_size
        ROOM = 20
        batches = weakref.WeakSet()
        model = torch.nn.Linear(8, 8)
        optimizer = torch.optim.SGD(model.parameters())
        def train(size, tried):
            batch = torch.ones(size, 8)
            batches.add(batch)
            loss = model(batch).sum()
            tried.append(sum(map(len, batches)))  # A batch that outlived its attempt would take up room.
            if tried[-1] > ROOM:
                run_out_of_memory()
            loss.backward()
            optimizer.step()
        def search():
            tried = []
            train(1, [])
            for size in (64, 32, 16):
                try:
                    train(size, tried)
                except torch.cuda.OutOfMemoryError:
                    pass
            find_executable_batch_size(train, 22)(tried)
            print(json.dumps(tried))
        gc.disable()
        search()
        with tracekit.recording("run"):
            search()
    """
    unrecorded, recorded = map(json.loads, run(tmp_path, FAILING + textwrap.dedent(script)).splitlines())
    assert recorded == unrecorded
    assert recorded[:4] == [64, 32, 16, 22]
    assert [22, 8] in [block["shape"] for block in walk_at_failure(tmp_path)["blocks"]]


@pytest.mark.parametrize(
    "reason",
    ["recorder._FAILURES_ALWAYS_SAVED = 1", "machine.allocation_count = lambda: 7"],
    ids=["many", "no allocation"],
)
def test_a_failure_too_soon_after_others_is_walked_from_its_traceback_at_exit(tmp_path, reason):
    script = f"""
        {reason}
        model = torch.nn.Linear(8, 8)
        torch.optim.SGD(model.parameters()).step()
        recorder._SECONDS_BETWEEN_LATER_FAILURES = {HANG_SECONDS}
        try:
            run_out_of_memory()
        except torch.cuda.OutOfMemoryError:
            pass
        def evaluate():
            outputs = [torch.ones({KEPT_ELEMENTS})]
            with torch.no_grad():
                run_out_of_memory()
        evaluate()
    """
    status, _, errors = record(tmp_path, FAILING + textwrap.dedent(script))
    assert status == 1, errors
    found = walk_at_failure(tmp_path)
    assert (found["holders"][0]["path"], found["holders"][0]["function"]) == ("outputs[*]", "evaluate")
    assert found["failure"]["grad_enabled"] is False
    assert sidecar(tmp_path)["written_at"] == "oom"
    assert "caught" in [walk["occasion"] for walk in sidecar(tmp_path)["walks"]]
    assert [one["function"] for one in found["failure"]["statements"]] == ["run_out_of_memory", "evaluate", "<module>"]


@needs("deepspeed")
def test_a_leak_is_named_under_zero_3(tmp_path):
    config = {"train_micro_batch_size_per_gpu": 4, "optimizer": ADAM}
    config["zero_optimization"] = {"stage": 3, "reduce_bucket_size": 1000}
    script = f"""
        deepspeed.init_distributed("gloo")
        engine = deepspeed.initialize(model=model, model_parameters=model.parameters(), config={config})[0]
        leak(engine, lambda loss: (engine.backward(loss), engine.step()))
    """
    record_one_rank(tmp_path, FAILING + LEAKING + textwrap.dedent(script))
    assert_leak_is_named(walk_at_failure(tmp_path))


def test_a_leak_on_the_cpu_is_named_at_the_latest_traces_end_and_no_move_is_advised(tmp_path):
    script = """
        import torch
        from tracekit.record import recorder
        model = torch.nn.Linear(8, 4096)
        optimizer, kept = torch.optim.SGD(model.parameters(), lr=0.1), []
        for number in range(12):
            output = model(torch.ones(256, 8))
            output.sum().backward()
            optimizer.step()
            kept.append(output.detach())
            if number == 0:  # A slow start ends an early trace, and a later one replaces it.
                recorder._active[0].on_tracing_over()
    """
    status, _, errors = record(tmp_path, textwrap.dedent(script))
    assert status == 0, errors
    finding = tracekit.analyze(tmp_path / "run").findings.filter(code="memory-growth").row(0, named=True)
    assert finding["title"].endswith("kept keeps more and more tensors")
    assert "kept.append" in finding["fix"]
    assert ".cpu()" not in finding["fix"]


def test_a_leak_is_named_on_each_rank_under_fsdp(tmp_path):
    script = """
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard
        torch.distributed.init_process_group("gloo")
        mesh = init_device_mesh("cpu", (2,))
        for part in (model[0], model[2], model):
            fully_shard(part, mesh=mesh)
        optimizer = torch.optim.Adam(model.parameters())
        leak(model, step)
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()
    """
    status, _, errors = record_two_ranks(tmp_path, FAILING + LEAKING + textwrap.dedent(script))
    assert status == 0, errors
    for rank in range(2):
        assert_leak_is_named(walk_at_failure(tmp_path, rank))


def test_a_leak_is_named_from_inside_a_compiled_graph(tmp_path):
    script = """
        # An operator is not traced into, so it fails while the compiled graph runs, as an allocation would.
        @torch.library.custom_op("job::allocate", mutates_args=())
        def allocate(hidden: torch.Tensor) -> torch.Tensor:
            return run_out_of_memory() if FAILS else hidden.clone()
        allocate.register_fake(torch.empty_like)
        allocate.register_autograd(lambda context, gradient: gradient)
        Last.forward = lambda self, hidden: allocate(hidden)
        optimizer = torch.optim.Adam(model.parameters())
        leak(torch.compile(model, backend="aot_eager", fullgraph=True), step)
    """
    status, _, errors = record(tmp_path, FAILING + LEAKING + textwrap.dedent(script))
    assert status == 0, errors
    assert "tracekit: warning" not in errors
    assert_leak_is_named(walk_at_failure(tmp_path))


@needs("IPython")
def test_a_notebook_is_told_what_its_last_error_and_its_cells_hold(tmp_path):
    cells = [
        "import json, torch, tracekit\nkept = [torch.ones(100) for _ in range(20)]",
        "def train():\n    hidden = torch.ones(3000)\n    raise torch.cuda.OutOfMemoryError\ntrain()",
        "print(json.dumps([holder['path'] for holder in tracekit.holders().to_dict()['holders']]))",
    ]
    script = f"""
        from IPython.core import interactiveshell
        for cell in {cells}:
            interactiveshell.InteractiveShell.instance(ipython_dir=".").run_cell(cell)
    """
    paths = json.loads(run(tmp_path, textwrap.dedent(script)).splitlines()[-1])
    assert paths[:2] == ["sys.last_value.__traceback__.f_locals['hidden']", "kept[*]"]

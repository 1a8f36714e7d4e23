"""What counts as a step, and what the trace leaves untouched. These jobs run in the tests' own process."""

import os
import warnings

import pytest
import torch

import tracekit
from tests.record.jobs import DEFAULT_STEPS, traced_names, traced_steps

ENOUGH_STEPS = 2 * DEFAULT_STEPS


def train(steps):
    model = torch.nn.Linear(8, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(steps):
        model(torch.ones(8)).sum().backward()
        optimizer.step()


def test_without_an_optimizer_a_step_is_one_pass_of_all_the_models(tmp_path):
    with tracekit.recording(tmp_path / "run"), torch.inference_mode():
        encoder = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8))
        decoder = torch.nn.Linear(8, 1)
        for _ in range(ENOUGH_STEPS):
            decoder(encoder(torch.ones(8)))
    assert traced_steps(tmp_path) == DEFAULT_STEPS
    assert traced_names(tmp_path).count("aten::linear") == 3 * DEFAULT_STEPS


def test_training_is_traced_in_place_of_an_evaluation_before_it(tmp_path):
    with tracekit.recording(tmp_path / "run"):
        model = torch.nn.Linear(8, 1)
        for _ in range(ENOUGH_STEPS):
            model(torch.ones(8))
        train(ENOUGH_STEPS)
    assert traced_names(tmp_path).count("AddmmBackward0") == DEFAULT_STEPS


def test_optimizers_that_step_inside_the_backward_pass_are_counted(tmp_path):
    with tracekit.recording(tmp_path / "run"):
        model = torch.nn.Linear(8, 1)
        optimizers = {parameter: torch.optim.SGD([parameter], 0.1) for parameter in model.parameters()}
        for parameter in model.parameters():
            parameter.register_post_accumulate_grad_hook(lambda stepped: optimizers[stepped].step())
        for _ in range(ENOUGH_STEPS):
            model(torch.ones(8)).sum().backward()
    assert traced_names(tmp_path).count("aten::linear") == DEFAULT_STEPS


@pytest.mark.filterwarnings("ignore:.*profiler_legacy:FutureWarning")
@pytest.mark.parametrize("steps_before", [0, 2])
@pytest.mark.parametrize(
    "profiler",
    [torch.autograd.profiler.emit_itt, torch.autograd.profiler.profile, torch.autograd.profiler_legacy.profile],
)
def test_the_jobs_own_profiler_runs_to_its_end(tmp_path, profiler, steps_before):
    with tracekit.recording(tmp_path / "run"):
        train(steps_before)
        with profiler():
            kind = torch._C._autograd._profiler_type()
            train(ENOUGH_STEPS)
            assert torch._C._autograd._profiler_type() == kind
    assert not torch.autograd._profiler_enabled()


def test_a_job_under_nsight_is_not_traced(tmp_path, monkeypatch):
    monkeypatch.setenv("NSYS_PROFILING_SESSION_ID", "1")
    with tracekit.recording(tmp_path / "run"):
        train(2)
        assert not torch.autograd._profiler_enabled()


@pytest.mark.parametrize("users_value", [None, "1"])
@pytest.mark.parametrize("failing_step", [2, ENOUGH_STEPS], ids=["in the trace", "after the trace"])
def test_kineto_is_never_left_to_detach_cupti_by_itself(tmp_path, monkeypatch, users_value, failing_step):
    """It would wait for a CUDA call that nothing is going to make."""
    monkeypatch.delenv("TEARDOWN_CUPTI", raising=False)
    if users_value:
        monkeypatch.setenv("TEARDOWN_CUPTI", users_value)
    seen, stop = [], torch.profiler.profile.stop

    def note_and_stop(profiler):
        seen.append(os.environ.get("TEARDOWN_CUPTI"))
        stop(profiler)

    monkeypatch.setattr(torch.profiler.profile, "stop", note_and_stop)
    with pytest.raises(MemoryError), tracekit.recording(tmp_path / "run"):
        train(failing_step)
        raise MemoryError
    assert seen == ["0"]
    assert os.environ.get("TEARDOWN_CUPTI") == users_value


def test_a_warning_that_python_shows_once_is_not_repeated(tmp_path):
    model = torch.nn.Linear(8, 1)
    with warnings.catch_warnings(record=True) as shown, tracekit.recording(tmp_path / "run"):
        warnings.simplefilter("default")
        for _ in range(ENOUGH_STEPS):
            warnings.warn("the job's own", stacklevel=1)
            model(torch.ones(8))
    assert [str(warning.message) for warning in shown] == ["the job's own"]


def test_the_block_leaves_torch_as_it_was(tmp_path):
    classes = (torch.nn.Module, torch.optim.Optimizer, torch.cuda.CUDAGraph, torch.autograd.profiler.emit_nvtx)
    train(1)  # The first optimizer imports the compiler, which makes changes of its own.
    before = [dict(vars(kind)) for kind in classes]
    with tracekit.recording(tmp_path / "run"):
        train(2)
    assert [dict(vars(kind)) for kind in classes] == before

"""A first step that failed is completed with the state of the job's own optimizer."""

import pytest

from tests.builders import GIB, MIB, notes
from tests.oom.jobs import LAYERS, Job, main
from tracekit.vocabulary.optimizers import UNKNOWN, kind_of

WEIGHT = 256 * MIB
MODEL = LAYERS * WEIGHT


def stepping(module):
    return main(70, f"~/{module}.py:step", "~/torch/optim/optimizer.py:wrapper")


def resumed_job():
    """The checkpoint stays on the GPU, so that with the gradients there are three copies of the weights."""
    job = Job()
    job.build(size=WEIGHT)
    for index in range(LAYERS):
        job.alloc(WEIGHT + index * 1024, main(20, "~/torch/serialization.py:load"))
    return job


def failed_in_its_first_update(folder, module):
    job = resumed_job()
    job.backward(job.forward(size=MIB), size=WEIGHT)
    for index in range(LAYERS - 1):
        job.alloc(WEIGHT + index * 1024, stepping(module))
    return job.fail(folder, stepping(module), WEIGHT)


@pytest.mark.slow
@pytest.mark.parametrize(("module", "copies"), [("torch/optim/sgd", 4), ("torch/optim/adam", 6)])
def test_the_step_needs_what_its_optimizer_needs(tmp_path, module, copies):
    """SGD adds its momentum, and Adam two moments and their square roots."""
    need = failed_in_its_first_update(tmp_path, module).oom["need"]
    assert need["bytes"] == pytest.approx(copies * MODEL, rel=0.03)


def test_under_sgd_freeing_the_checkpoint_is_enough(tmp_path):
    first = failed_in_its_first_update(tmp_path, "torch/optim/sgd").oom["fixes"][0]
    assert ("map_location" in first["fix"], first["set"]) == (True, {})
    assert first["peak_bytes"] == pytest.approx(3 * MODEL, rel=0.03)
    assert first["fits"] is not False


@pytest.mark.slow
@pytest.mark.parametrize(("module", "fits"), [("torch/optim/adam", True), ("prodigyopt/prodigy", None)])
def test_adams_state_is_no_bound_for_an_optimizer_that_is_not_known(tmp_path, module, fits):
    assert failed_in_its_first_update(tmp_path, module).analysis.whatif(capacity="70GiB").fits is fits


def failed_before_its_first_update(folder, loaded_moments=0):
    job = Job()
    job.build(size=WEIGHT)
    for index in loaded_moments * list(range(LAYERS)):
        job.alloc(WEIGHT + index * 1024, main(21, "~/torch/optim/optimizer.py:load_state_dict"))
    job.forward(size=MIB)
    job.alloc(WEIGHT, [])
    return job.fail(folder, [], WEIGHT).analysis


@pytest.mark.slow
@pytest.mark.parametrize(("capacity", "fits"), [("2.5GiB", False), ("4GiB", None), ("9GiB", True)])
def test_an_optimizer_that_never_ran_may_keep_anything_up_to_adams_state(tmp_path, capacity, fits):
    """Weights and gradients take 2 GiB, and Adam would make that 5. The CUDA context takes most of another."""
    prediction = failed_before_its_first_update(tmp_path).whatif(capacity=capacity)
    assert prediction.fits is fits
    assert ("what the optimizer keeps" in notes(prediction)) == (fits is None)


def test_state_that_was_loaded_is_all_the_state_there_is(tmp_path):
    prediction = failed_before_its_first_update(tmp_path, loaded_moments=1).whatif(capacity="70GiB")
    assert prediction.to_dict()["by_category"]["optimizer_state"] == pytest.approx(GIB, rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        *((name, {}) for name in ("Adam", "AdamW", "RAdam", "NAdam", "Adamax", "Adadelta", "Adagrad", "Adafactor")),
        ("SGD", {}),
        ("SGD", {"momentum": 0.9}),
        ("RMSprop", {}),
        ("RMSprop", {"momentum": 0.9, "centered": True}),
    ],
)
def test_torchs_optimizers_keep_what_the_table_allows(name, arguments):
    torch = pytest.importorskip("torch")
    weight = torch.nn.Parameter(torch.ones(512, 512))
    weight.grad = torch.ones_like(weight)
    optimizer = getattr(torch.optim, name)([weight], **arguments)
    optimizer.step()
    kept = sum(tensor.nbytes for tensor in optimizer.state[weight].values() if tensor is not None)
    kind = kind_of(name)
    assert kind is not UNKNOWN
    assert kind.state.least <= round(kept / weight.nbytes) <= kind.state.most

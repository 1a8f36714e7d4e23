"""What a walk stores of a failure. The scripts call `fail()` where the allocator would call the recorder."""

import json
import runpy
import subprocess
import sys
import textwrap
import types
from unittest import mock

import pytest

from tests.record.holders.scenes import walk
from tests.record.jobs import HANG_SECONDS
from tracekit.record.holders import frames, statement
from tracekit.record.holders.source import Sources

WALK_AT_FAILURE = f"""
import json, pathlib, torch
from tracekit.record.holders.heap import Limits
from tracekit.record.holders.walk import Failure, walk
def fail():
    pathlib.Path("walk.json").write_text(json.dumps(walk("cpu", Failure.now(), limits=Limits(seconds={HANG_SECONDS}))))
"""


def run(tmp_path, source, look):
    found = []
    (tmp_path / "job.py").write_text("import torch\n" + textwrap.dedent(source))
    runpy.run_path(str(tmp_path / "job.py"), {"fail": lambda *_: found.append(look()) or 0})
    return found[0]


def walk_in_own_process(tmp_path, source):
    """A walk sees every optimizer in the process, and one that another test has left would change the roles."""
    (tmp_path / "job.py").write_text(WALK_AT_FAILURE + textwrap.dedent(source))
    subprocess.run([sys.executable, "job.py"], cwd=tmp_path, check=True, timeout=HANG_SECONDS)
    return json.loads((tmp_path / "walk.json").read_text())


def calls_of_the_job():
    return [call for call in next(iter(frames.running_calls().values())) if call.file.endswith("job.py")]


HELPERS = """
def optimize(loss):
    if loss is None:
        loss.backward()
def train(data=None):
    for loss in ():
        loss.backward()
"""


@pytest.mark.parametrize(
    ("source", "follows"),
    [
        ("loss = fail()\nif loss:\n    loss.backward()", True),
        ("def forward():\n    return fail()\nloss = forward()\noptimize(loss)", True),
        ("total = 0\nfor _ in range(1):\n    total += fail()\nif total:\n    total.backward()", True),
        ("rollout = fail()\ntrain(rollout)", True),
        ("train(fail())", True),
        ("score = fail()\nprint(score)\ntrain()", False),
        ("for _ in range(1):\n    for loss in ():\n        loss.backward()\n    score = fail()", False),
        ("score = fail()\nfor loss in ():\n    loss.backward()", False),
    ],
)
def test_whether_the_job_goes_on_to_backward(tmp_path, source, follows):
    assert run(tmp_path, HELPERS + source, lambda: statement.backward_follows(calls_of_the_job(), Sources())) is follows


def test_the_statement_gives_the_shapes_of_what_it_names_and_asks_no_property(tmp_path):
    source = """
    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(2, 3))
        @property
        def costly(self):
            asked.append(1)
        def forward(self, batch, rows):
            return fail(batch["ids"], self.weight, torch.zeros(rows * 2, *SIDES)), self.costly if asked else None
    asked, SIDES = [], (4, 5)
    Net()({"ids": torch.zeros(7, dtype=torch.long)}, 3)
    assert not asked
    """
    inner = run(tmp_path, source, lambda: statement.failing_statements(calls_of_the_job(), Sources()))[0]
    shapes = [(one["name"], list(one["shape"])) for one in inner["operands"]]
    assert shapes == [("batch['ids']", [7]), ("self.weight", [2, 3]), ("torch.zeros", [6, 4, 5])]


def test_the_jobs_state_and_what_it_does_not_need(tmp_path):
    source = """
    class Failing(torch.nn.Linear):
        def forward(self, x):
            return fail()
    student, teacher = Failing(100, 100).eval(), torch.nn.Linear(100, 100)
    student.gradient_checkpointing = True
    optimizer = torch.optim.SGD(student.parameters())
    raw, needed = torch.zeros(900, 100), torch.zeros(800, 100)
    target = teacher(torch.zeros(700, 100)).exp().sum()
    own = (student.weight.repeat(6, 1) * 2).exp().sum()
    student(needed)
    print(target, own)
    """
    found = walk_in_own_process(tmp_path, source)
    model = {"path": "student", "kind": "Failing", "is_running": True, "training": False, "checkpointing": True}
    assert model in found["models"]
    assert {"path": "optimizer", "kind": "SGD", "steps": ["student"]} in found["optimizers"]
    assert (found["inputs"][0]["shape"], found["failure"]["grad_enabled"]) == ([800, 100], True)
    holders = {holder["path"]: holder for holder in found["holders"]}
    assert [holders[f"{name}.parameters()[*]"]["role"] for name in ("student", "teacher")] == ["trained", "unstepped"]

    def flags(path, flag):
        return {
            block.get(flag, False) for block in found["blocks"] if found["holders"][block["holder"]]["path"] == path
        }

    assert (flags("raw", "is_unused"), flags("needed", "is_unused")) == ({True}, {False})
    assert (flags("target.grad_fn", "trains_nothing"), flags("own.grad_fn", "trains_nothing")) == ({True}, {False})


def test_an_object_of_the_users_class_inside_a_library_is_named_by_its_class(tmp_path):
    source = """
    import types
    class Task:
        __module__ = "__main__"
    trainer = types.SimpleNamespace(_loop=types.SimpleNamespace(source=Task()))
    trainer._loop.source.scores = [torch.zeros(1 << 22)]
    fail()
    """
    with mock.patch.dict(sys.modules, __main__=types.ModuleType("__main__")):
        found = run(tmp_path, source, lambda: walk("cpu"))
    assert "(Task).scores[*]" in [holder["path"] for holder in found["holders"]]


def test_a_new_tensor_has_a_name_even_where_its_call_begins_with_no_variable(tmp_path):
    source = "fail((torch.ones(1) + 1).new_zeros(2, 3))"
    inner = run(tmp_path, source, lambda: statement.failing_statements(calls_of_the_job(), Sources()))[0]
    assert {"name": "new_zeros", "shape": [2, 3], "is_new": True} in inner["operands"]


@pytest.mark.parametrize(("index", "shapes"), [(-3, []), (-2, [(4,)]), (1, [(5,)]), (2, [])])
def test_an_item_in_a_branch_that_did_not_run_may_be_out_of_range(tmp_path, index, shapes):
    source = f"""
    states, back, is_warm = [torch.zeros(4), torch.zeros(5)], {index}, False
    fail(states[back] if is_warm else None)
    """
    inner = run(tmp_path, source, lambda: statement.failing_statements(calls_of_the_job(), Sources()))[0]
    assert [operand["shape"] for operand in inner["operands"]] == shapes

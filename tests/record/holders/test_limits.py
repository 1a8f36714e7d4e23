"""The walk is bounded, and says when it stopped early."""

import gc
import json
import subprocess
import sys
import textwrap

import pytest
import torch

from tests.record.holders.scenes import Box, Planted, collector_off, holder_at, walk
from tests.record.jobs import HANG_SECONDS
from tracekit.record.holders import tensors
from tracekit.record.holders.heap import Heap, Limits

# The walk looks at its limits between objects, so it may pass one by a container and the work between two looks.
OVERSHOOT = 30_000
PREAMBLE = """
import json, resource, sys, torch
from tracekit.record.holders import heap, walk
# A slow machine must not stop these walks.
heap.Heap.is_out_of_time = lambda self: False
def peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
def report():
    before = peak()
    found = walk.walk("cpu")
    paths = [holder["path"] for holder in found["holders"]]
    print(json.dumps({"paths": paths, "stopped_by": found["stopped_by"], "bytes": peak() - before}))
"""


def reports_of(script):
    """Runs a script in a process of its own, whose peak memory is the script's and whose crash is only a failure."""
    command = [sys.executable, "-c", PREAMBLE + textwrap.dedent(script)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=HANG_SECONDS)
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


@pytest.mark.parametrize(
    ("limits", "reason"),
    [(Limits(objects=1000), "objects"), (Limits(references=1000), "objects"), (Limits(seconds=0), "seconds")],
    ids=["objects", "references", "seconds"],
)
def test_each_limit_stops_the_walk_and_is_named(limits, reason):
    found = walk("cpu", limits=limits)
    assert found["stopped_by"] == reason
    assert all(holder["reach"] == "named" for holder in found["holders"])


def explored(root, limits):
    heap = Heap(lambda kind: None, (), limits)
    heap.explore([root])
    return heap


@pytest.mark.parametrize(("lists", "length"), [(30, 10_000), (1, 300_000)], ids=["many lists", "one list"])
def test_the_limit_on_objects_holds_however_they_are_nested(lists, length):
    heap = explored([[[] for _ in range(length)] for _ in range(lists)], Limits(objects=1000))
    assert heap.stopped_by == "objects"
    assert len(heap.objects) <= 1000 + OVERSHOOT


def test_a_data_set_of_numbers_uses_up_no_limit():
    assert explored([list(range(1000)) for _ in range(100)], Limits(references=1000)).stopped_by is None


def test_a_graph_that_was_cut_short_is_not_said_to_train_nothing():
    planted, nodes = Planted(), 20_000
    loss = torch.ones(1, requires_grad=True)
    for _ in range(nodes):
        loss = loss + 1
    loss = loss * planted.new("saved")
    found = walk("cpu", limits=Limits(objects=nodes // 2))
    del loss  # Otherwise a failure's traceback would keep the graph, for every later test to walk.
    assert found["stopped_by"] == "objects"
    assert "trains_nothing" not in holder_at(found, planted["saved"])


def test_a_list_of_tens_of_millions_is_searched_and_not_copied():
    items = 30_000_000
    (found,) = reports_of(f"""
        tokens = [0] * {items}
        tokens[0], tokens[-1] = torch.ones(1), {{"last": torch.ones(2)}}
        report()
    """)
    assert (found["paths"], found["stopped_by"]) == (["tokens[*]['last']", "tokens[*]"], None)
    assert found["bytes"] < 8 * items / 2


def test_a_very_deep_graph_is_followed_to_its_end_in_little_memory_and_can_then_be_freed():
    nodes, bytes_for_a_node = 200_000, 2000
    (found,) = reports_of(f"""
        total = torch.ones(8, requires_grad=True).sum()
        for _ in range({nodes}):
            total = -total
        report()
        del total
    """)
    assert (found["paths"], found["stopped_by"]) == (["total.grad_fn", "total"], None)
    assert found["bytes"] < nodes * bytes_for_a_node


def test_a_walk_leaves_no_holder_of_its_own_for_the_next_to_find():
    planted = Planted()
    with collector_off():
        box = Box(loss=torch.ones(1, requires_grad=True))
        box.itself, box.loss = box, box.loss * planted.new("kept")
        for _ in range(2 * tensors._NODES_FREED_BY_RECURSION):
            box.loss = -box.loss
        del box
        reaches = [holder_at(walk("cpu"), planted["kept"])["reach"] for _ in range(2)]
    gc.collect()
    assert reaches == ["garbage", "garbage"]


def test_a_tuple_that_is_still_being_built_is_left_alone():
    (found,) = reports_of("""
        def load(number):
            if number == 2:
                report()
            return torch.ones(8)
        batch = tuple(load(number) for number in range(3))
    """)
    assert found["paths"] == ["(unnamed Tensor)"]

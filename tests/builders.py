"""Tiny captures, written event by event."""

import json
import pickle
from contextlib import contextmanager
from pathlib import Path

import tracekit

FIXTURES = Path(__file__).parent.parent / "fixtures"
DEMO = Path(tracekit.__file__).parent / "demo"  # This is a recording of a job whose running metric keeps its graphs.
KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30


def stack(*places):
    """Frames from "path:function" or "path:function:line", innermost first. "~/" is site-packages."""
    parts = [[*place.replace("~/", "/env/site-packages/").split(":"), "1"] for place in places]
    return [{"filename": file, "name": name, "line": int(line)} for file, name, line, *_ in parts]


MAIN = stack("/job/train.py:<module>:50")
BUILD = stack("~/torch/nn/modules/linear.py:__init__") + MAIN
CALL = stack("~/torch/nn/modules/module.py:_call_impl", "/job/train.py:<module>:60")
FORWARD = stack("/job/model.py:forward:7") + CALL
BACKWARD = []
STEP = stack("~/torch/optim/adam.py:step") + MAIN
ZERO_GRAD = stack("~/torch/optim/optimizer.py:zero_grad") + MAIN


def forward_at(line):
    return stack(f"/job/model.py:forward:{line}") + CALL


class Snapshot:
    """Each block gets a segment of its own unless it is given an address."""

    def __init__(self, device=0, **settings):
        self.device, self.settings = device, settings
        self.entries, self.annotations = [], []
        self.live, self.segments = {}, {}
        self._next = 1 << 40

    def event(self, action, address, size, frames=(), **more):
        entry = {"action": action, "addr": address, "size": size, "stream": 0, "frames": list(frames)}
        self.entries.append(entry | {"time_us": 10 * len(self.entries)} | more)

    def reserve(self, size, pool=(0, 0), action="segment_alloc"):
        address, self._next = self._next, self._next + size + GIB
        self.segments[address] = (size, pool)
        self.event(action, address, size)
        return address

    def alloc(self, size, frames=MAIN, at=None):
        address = self.reserve(-(-size // 512) * 512) if at is None else at
        self.live[address] = (size, frames)
        self.event("alloc", address, size, frames)
        return address

    def free(self, address, frames=MAIN, pending=False):
        size, _ = self.live[address]
        self.event("free_requested", address, size, frames)
        if not pending:
            self.complete(address)

    def complete(self, address):
        size, _ = self.live.pop(address)
        self.event("free_completed", address, size)
        if self.segments.get(address, [0])[0] == -(-size // 512) * 512:
            self.event("segment_free", address, self.segments.pop(address)[0])

    def oom(self, size, frames=FORWARD, free=0):
        self.event("oom", None, size, frames, device_free=free)
        del self.entries[-1]["addr"]

    @contextmanager
    def annotated(self, name):
        self.annotations.append({"name": name, "stage": "START", "time_us": 10 * len(self.entries) - 5})
        yield
        self.annotations.append({"name": name, "stage": "END", "time_us": 10 * len(self.entries) - 4})

    def train_step(self, activation=3000, weight=1000, update=True):
        saved = self.alloc(activation, FORWARD)
        gradient = self.alloc(weight, BACKWARD)
        self.free(saved, BACKWARD)
        if update:
            self.free(self.alloc(100, STEP), STEP)
        self.free(gradient, ZERO_GRAD if update else BACKWARD)

    def _segment(self, start, size, pool):
        blocks = [
            {"address": address, "size": held, "requested_size": held, "state": "active_allocated", "frames": frames}
            for address, (held, frames) in sorted(self.live.items())
            if start <= address < start + size
        ]
        return {"device": self.device, "address": start, "total_size": size, "segment_pool_id": pool, "blocks": blocks}

    def document(self):
        return {
            "segments": [self._segment(start, *rest) for start, rest in self.segments.items()],
            "device_traces": [[] for _ in range(self.device)] + [self.entries],
            "allocator_settings": {"expandable_segments": False, **self.settings},
            "external_annotations": self.annotations,
        }

    def save(self, folder, name="snapshot.pickle"):
        (folder / name).write_bytes(pickle.dumps(self.document()))
        return folder / name

    def analyze(self, folder, *others, **options):
        return tracekit.analyze(self.save(folder), *others, **options)


class Trace:
    def __init__(self, older=0, **header):
        self.events, self.header = [], header
        self.total, self.sizes = older, {}
        self._now, self._thread = 0, 1

    def _tick(self):
        self._now += 1
        return self._now

    @contextmanager
    def span(self, name, category="cpu_op", thread=None, **args):
        outer, self._thread = self._thread, thread or self._thread
        event = {"ph": "X", "cat": category, "name": name, "pid": 1, "tid": self._thread, "ts": self._tick()}
        yield
        self.events.append(event | {"dur": self._tick() - event["ts"], "args": args})
        self._thread = outer

    def node(self, name):
        return self.span(f"autograd::engine::evaluate_function: {name}", thread=2)

    def memory(self, size, name="[memory]", **args):
        totals = {"Total Allocated": self.total, "Total Reserved": self.total + 512}
        args = {"Bytes": size, "Device Type": 1, "Device Id": 0, **totals, **args}
        self.events.append({"ph": "i", "name": name, "pid": 1, "tid": self._thread, "ts": self._tick(), "args": args})

    def alloc(self, size, operator=None, tracked=False):
        if operator:
            with self.span(operator, **{"Sequence number": 1} if tracked else {}):
                return self.alloc(size)
        address = (len(self.sizes) + 1) << 32
        self.sizes[address] = size
        self.total += size
        self.memory(size, Addr=address)
        return address

    def free(self, address):
        self.total -= self.sizes[address]
        self.memory(-self.sizes[address], Addr=address)

    def call(self, operator):
        with self.span(operator):
            pass

    def text(self, **options):
        return json.dumps({**self.header, "traceEvents": self.events}, **options)

    def save(self, folder, name="trace.json"):
        (folder / name).write_text(self.text())
        return folder / name

    def analyze(self, folder, *others):
        return tracekit.analyze(self.save(folder), *others)


def first_device(analysis):
    return analysis.to_dict()["devices"][0]


def findings(analysis):
    return {finding["code"]: finding for finding in reversed(analysis.to_dict()["findings"])}


def notes(analysis):
    return " ".join(analysis.to_dict()["notes"])


def by_size(analysis, column="category"):
    """Tests give each block a size of its own, and look it up by that."""
    return dict(analysis.allocations.select("size", column).iter_rows())


def oom_log(
    folder, request="1.00 GiB", allocated="10.00 GiB", free="100.00 MiB", middle="", prefix="", cached="0 bytes"
):
    (folder / "job.log").write_text(
        f"{prefix}torch.OutOfMemoryError: CUDA out of memory. Tried to allocate {request}. GPU 0 has a total capacity "
        f"of 80.00 GiB of which {free} is free. {middle}Of the allocated memory {allocated} is allocated by PyTorch, "
        f"and {cached} is reserved by PyTorch but unallocated.\n"
    )
    return folder / "job.log"


def config(folder, **zero):
    (folder / "ds.json").write_text(json.dumps({"zero_optimization": zero}))
    return folder / "ds.json"

"""Tiny jobs with a sidecar, in which a test says what the recorder's walk found."""

import json

import tracekit
from tests.oom.jobs import Failure, Job


def operand(name, *shape, dtype="float32", **more):
    return {"name": name, "shape": shape, "dtype": dtype, **more}


def statement(text, *operands, line=60, is_users=True, function="<module>"):
    place = {"file": "/job/train.py" if is_users else "/env/site-packages/torch/nn/functional.py", "line": line}
    return place | {"text": text, "function": function, "is_users": is_users, "operands": operands}


def line(number, text):
    return {"file": "/job/train.py", "line": number, "text": text}


class Walked(Job):
    def __init__(self):
        super().__init__()
        self.walk = {"holders": [], "blocks": [], "models": [], "optimizers": []}

    def hold(self, path, addresses, block=None, **holder):
        """`block` has what the walk says of each block, and `holder` what it says of them together."""
        variable = path.removesuffix(".grad_fn").partition("[*]")[0].removesuffix(".parameters()")
        holds = "graph" if path.endswith(".grad_fn") else "tensors"
        for address in addresses:
            found = {"address": address, "bytes": self.live[address][0], "holder": len(self.walk["holders"])}
            self.walk["blocks"].append(found | (block or {}))
        self.walk["holders"].append({"path": path, "variable": variable, "holds": holds, "is_users": True} | holder)

    def with_model(self, name="model", role="trained", line=10, **model):
        weights = self.build(line)
        self.hold(f"{name}.parameters()[*]", weights, holds="weights", role=role)
        self.walk["models"].append({"path": name, "kind": "Net", "is_running": True} | model)
        if role == "trained":
            self.walk["optimizers"].append({"path": "optimizer", "kind": "Adam", "steps": [name]})
        return self

    def write(self, folder, **walk):
        folder.mkdir(exist_ok=True)
        now = 1000 * self.entries[-1]["time_us"]
        if "failure" in walk:
            walk["failure"] = {"time_ns": now} | walk["failure"]
        walks = [{"device": "cuda:0", "time_ns": now} | self.walk | walk]
        sidecar = {"format": "tracekit-sidecar", "version": 1, "rank": 0, "device": "cuda:0", "walks": walks}
        (folder / "rank0.tracekit.json").write_text(json.dumps(sidecar))
        self.save(folder)
        return folder

    def fail(self, folder, frames, size, *statements, **failure):
        self.oom(size, frames)
        failure = {"grad_enabled": True, "backward_follows": True, "statements": statements} | failure
        return Failure(tracekit.analyze(self.write(folder, failure=failure)))

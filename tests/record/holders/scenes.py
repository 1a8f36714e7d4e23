"""Ways to plant tensors, and to look them up in a walk."""

import gc
from contextlib import contextmanager
from functools import partial

import torch

from tests.record.jobs import HANG_SECONDS
from tracekit.record.holders import walk as walking
from tracekit.record.holders.heap import Limits

ELEMENTS = 64
BYTES = 4 * ELEMENTS
# Neither a slow machine nor what other tests have left in the process may stop a walk.
walk = partial(walking.walk, limits=Limits(objects=10_000_000, seconds=HANG_SECONDS))


class Box:
    def __init__(self, **attributes):
        vars(self).update(attributes)


class Planted(dict):
    """The address of each tensor that a scene made, by a label. It holds no tensor."""

    def new(self, label, elements=ELEMENTS):
        return self.note(label, torch.ones(elements))

    def note(self, label, tensor):
        self[label] = tensor.untyped_storage().data_ptr()
        return tensor


def holder_at(found, address):
    """Returns the fields of a block together with those of its holder. The block must be listed exactly once."""
    (block,) = (block for block in found["blocks"] if block["address"] == address)
    return block | found["holders"][block["holder"]]


@contextmanager
def collector_off():
    gc.disable()
    try:
        yield
    finally:
        gc.enable()

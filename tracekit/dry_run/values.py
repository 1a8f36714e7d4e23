"""What a dry run takes a value to be, where the model's code needs one that only real data would give."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from tracekit.evidence.plan import Assumption

aten = torch.ops.aten
# It takes an operator, its arguments and its keyword arguments, and returns fake results.
RunFake = Callable[[Any, Any, dict[str, Any]], Any]

# These operators hand a value to Python.
READING = (aten._local_scalar_dense, aten.equal, aten.allclose)
VALUE_READ = Assumption(
    "At {site} the model reads a value that depends on its data. A number is taken to be 1, and a check to find "
    "nothing amiss. Another branch may need more, so no fit is promised.",
    rules_out_a_fit=True,
)
# These return as many elements as a mask selects.
SELECTING = (aten.nonzero, aten.masked_select, aten.index)
ALL_SELECTED = Assumption("At {site} the data decides how many elements are selected. All are taken to be, the most.")
# The last result of each of these is indices.
CHOOSING = (aten.topk, aten.argmax, aten.max)
EVEN_CHOICES = Assumption(
    "At {site} the data decides what is chosen, as a router chooses experts. The choices are taken to be spread evenly."
)

# LayerDrop skips a layer if one uniform draw is below its rate. With the highest draw, every layer runs.
_HIGHEST_DRAW = 1 - 2**-8


def computed(operator: Any, args: Any, kwargs: Any) -> Any:
    """Really runs an operator whose operands are known."""
    result = operator(*args, **kwargs)
    if operator.overloadpacket is aten.rand and result.numel() == 1:
        result.fill_(_HIGHEST_DRAW)
    return result


def read(operator: Any, tensor: Any, made_by: Any) -> bool | int | float:
    """Returns the answer with which a check such as `isnan(x).any()` or `(x >= 0).all()` finds nothing amiss."""
    if operator.overloadpacket is not aten._local_scalar_dense:
        return True
    if tensor.dtype == torch.bool:
        return made_by is not None and made_by.overloadpacket in (aten.all, aten._is_all_true)
    return 1.0 if tensor.is_floating_point() else 1


def even_choices(operator: Any, args: Any, indices: Any) -> Any:
    """Returns real indices of the shape of `indices`, which go through all the candidates in turn."""
    names = [argument.name for argument in operator._schema.arguments]
    default = -1 if operator.overloadpacket is aten.topk else None
    dimension = dict(zip(names, args, strict=False)).get("dim", default)
    candidates = args[0].numel() if dimension is None or not args[0].dim() else args[0].shape[dimension]
    return (torch.arange(indices.numel()) % candidates).reshape(indices.shape)


def selected(operator: Any, args: Any, count_selected: Callable[[Any], int], run_fake: RunFake) -> Any:
    """Returns the fake result of one of `SELECTING`. `count_selected` says how many elements a mask selects."""
    source = args[0]
    if operator.overloadpacket is aten.nonzero:
        return _empty(run_fake, [count_selected(source), source.dim()], torch.long)
    if operator.overloadpacket is aten.masked_select:
        count = count_selected(args[1]) * math.prod(torch.broadcast_shapes(source.shape, args[1].shape))
        return _empty(run_fake, [count // max(1, args[1].numel())], source.dtype)
    # Indexing with a mask is indexing with the positions that it selects, one list for each of its dimensions.
    indices = []
    for index in args[1]:
        if index is None or index.dtype not in (torch.bool, torch.uint8):
            indices.append(index)
        else:
            indices += [_empty(run_fake, [count_selected(index)], torch.long)] * index.dim()
    return run_fake(operator, (source, indices), {})


def ctc_loss(args: Any, run_fake: RunFake) -> tuple[Any, Any]:
    """Returns the losses, and the table over frames and the longest target that backward reads."""
    (frames, batch, _), longest = args[0].shape, int(max(args[3]))
    return _empty(run_fake, [batch], args[0].dtype), _empty(run_fake, [batch, frames, 2 * longest + 1], args[0].dtype)


def grouped_product(args: Any, run_fake: RunFake) -> Any:
    """Returns the experts' matrix products. A GPU makes them in any type, and torch's fake form only in bf16."""
    left, right = args[:2]
    groups = [] if left.dim() != right.dim() else [len(left) if left.dim() == 3 else len(args[2])]
    return _empty(run_fake, [*groups, left.shape[-2], right.shape[-1]], left.dtype)


def _empty(run_fake: RunFake, shape: list[int], dtype: Any) -> Any:
    return run_fake(aten.empty.memory_format, (shape,), {"dtype": dtype})

"""Makes the CPU's autocast cast as CUDA's does, which also runs norms, softmax, powers and sums in 32 bits.

torch is asked which operators only CUDA's autocast handles. Those that only the CPU's widens, such as a reflecting pad,
stay widened, which errs towards more memory.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from tracekit.dry_run.overrides import Override

aten = torch.ops.aten

_KEY = "AutocastCPU"
# These are from ATen/autocast_mode.h. Any other operator runs in 32 bits.
_IN_16_BITS = frozenset(
    [
        "_convolution",
        "_scaled_dot_product_flash_attention",
        "_thnn_fused_gru_cell",
        "_thnn_fused_lstm_cell",
        "addmv",
        "addr",
        "chain_matmul",
        "convolution",
        "cudnn_convolution",
        "cudnn_convolution_transpose",
        "einsum",
        "gru_cell",
        "linalg_multi_dot",
        "lstm_cell",
        "mv",
        "rnn_relu_cell",
        "rnn_tanh_cell",
    ]
)
_IN_THE_WIDEST_TYPE = frozenset(
    ["addcdiv", "addcmul", "atan2", "bilinear", "cross", "dot", "index_put", "scatter_add", "tensordot", "vdot"]
)


def overrides() -> Iterator[Override]:
    for operator in _only_on_cuda():
        yield Override(operator, _KEY, partial(_as_on_cuda, operator), partial(_without_autocast, operator))
    # The CPU widens the logits first. CUDA takes their log-softmax as they are, and widens that.
    loss = aten.cross_entropy_loss.default
    yield Override(loss, _KEY, loss.decompose, partial(_cast_to, lambda _: torch.float32, loss))


@cache
def _only_on_cuda() -> list[Any]:
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    operators = []
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("aten::") and has_kernel(name, "AutocastCUDA") and not has_kernel(name, _KEY):
            packet, _, overload = name.removeprefix("aten::").partition(".")
            operators.append(getattr(getattr(aten, packet), overload or "default"))
    return operators


def _as_on_cuda(operator: Any, *args: Any, **kwargs: Any) -> Any:
    name, names = operator.overloadpacket.__name__, [argument.name for argument in operator._schema.arguments]
    if name in _IN_16_BITS:
        return _cast_to(lambda _: torch.get_autocast_dtype("cpu"), operator, *args, **kwargs)
    if name in _IN_THE_WIDEST_TYPE:
        return _cast_to(_widest, operator, *args, **kwargs)
    if "dtype" not in names:
        return _cast_to(lambda _: torch.float32, operator, *args, **kwargs)
    # An operator that can be told its result's type is, unless the caller has chosen one.
    given = dict(zip(names, args, strict=False)) | kwargs
    if given.get("dtype") is None and _is_castable(args[0]):
        args, kwargs = args[: names.index("dtype")], kwargs | {"dtype": torch.float32}
    return _without_autocast(operator, *args, **kwargs)


def _is_castable(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.dtype != torch.float64


def _widest(args: Any) -> Any:
    has_wide = any(_is_castable(value) and value.dtype == torch.float32 for value in tree_leaves(args))
    return torch.float32 if has_wide else torch.get_autocast_dtype("cpu")


def _cast_to(type_for: Callable[[Any], Any], operator: Any, *args: Any, **kwargs: Any) -> Any:
    dtype = type_for(args)
    args, kwargs = tree_map_only(_is_castable, lambda tensor: tensor.to(dtype), (args, kwargs))
    return _without_autocast(operator, *args, **kwargs)


def _without_autocast(operator: Any, *args: Any, **kwargs: Any) -> Any:
    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)):
        return operator(*args, **kwargs)

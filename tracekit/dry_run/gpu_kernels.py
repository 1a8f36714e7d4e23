"""The kernels that torch chooses on a GPU and not on the CPU, and the memory that kernels take beside their results."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from tracekit.allocator.sizes import CUBLAS_WORKSPACES
from tracekit.dry_run.ledger import Ledger
from tracekit.dry_run.overrides import Override
from tracekit.evidence.plan import Masks
from tracekit.units import FP32_BYTES, MIB
from tracekit.vocabulary import phases, simulated

aten = torch.ops.aten

# At this key an operator that is made of others can be made of different ones, and autograd follows those.
_KEY = "AutogradCPU"
# These limits are from sdp_utils.cpp, in torch's CUDA sources.
_WIDEST_FLASH_HEAD = 256
_EFFICIENT_ALIGNMENT_BYTES = 16
_MASK_ALIGNMENT = 8
_MATRIX_PRODUCTS = (aten.mm, aten.addmm, aten.bmm, aten.baddbmm)
_ATTENTION_BACKWARD = (
    aten._scaled_dot_product_flash_attention_backward,
    aten._scaled_dot_product_efficient_attention_backward,
)
_CONVOLUTIONS = (aten.convolution, aten.convolution_backward)
# A sum over at least so many rows stages so many bytes for each element, up to a limit. They were read from snapshots
# of an H200.
_LEAST_STAGED_ROWS, _STAGED_BYTES, _MOST_STAGED_BYTES = 1024, 8, 132 * MIB


class KernelMemory:
    """Chooses kernels as a GPU would. One older than Ampere has no flash attention."""

    def __init__(self, ledger: Ledger, has_flash_attention: bool) -> None:
        self.masks = Masks()
        self._ledger, self._has_flash_attention = ledger, has_flash_attention
        self._phases_with_workspace: set[str] = set()

    def overrides(self) -> Iterator[Override]:
        kernels: dict[Any, Any] = {
            aten.scaled_dot_product_attention.default: self._attention,
            aten.dropout.default: _dropout,
        }
        if hasattr(aten, "_fused_rms_norm_backward"):  # torch has it from 2.9.
            kernels[aten.rms_norm.default] = _rms_norm
        for operator, kernel in kernels.items():
            yield Override(operator, _KEY, kernel, operator.decompose)

    def add_own_memory(self, operator: Any, args: Any, operands: Sequence[Any], results: Sequence[Any]) -> None:
        """Adds what a kernel allocates inside itself, which no operator's result shows."""
        kind, ledger = operator.overloadpacket, self._ledger
        if kind in _MATRIX_PRODUCTS and ledger.phase not in self._phases_with_workspace:
            # Forward's thread and backward's each get one.
            self._phases_with_workspace.add(ledger.phase)
            ledger.open(operator, max(CUBLAS_WORKSPACES), simulated.WORKSPACE)
        elif kind in _ATTENTION_BACKWARD:
            ledger.free(ledger.open(operator, _attention_scratch(*operands[1:3]), simulated.SCRATCH))
        elif kind in (aten.sum, aten.mean) and (size := _reduction_scratch(args, results[0])):
            ledger.free(ledger.open(operator, size, simulated.SCRATCH))
        elif kind in _CONVOLUTIONS and operands[0].element_size() < FP32_BYTES:
            # cuDNN's 16-bit kernels work with the channels last, on copies of the input and the output.
            size = operands[0].nbytes + (results[0] if kind is aten.convolution else operands[1]).nbytes
            ledger.free(ledger.open(operator, size, simulated.SCRATCH))

    def _attention(
        self,
        query: Any,
        key: Any,
        value: Any,
        attn_mask: Any = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        *,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Any:
        """Takes flash attention if it can, else the memory-efficient kernel, and else writes the scores out."""
        if attn_mask is not None and attn_mask.dtype == torch.bool:
            attn_mask = torch.where(attn_mask, query.new_zeros(()), query.new_full((), -torch.inf))
        # No fused kernel broadcasts the keys over the batch or the heads, though flash attention can be told to share.
        is_alike = query.dim() == key.dim() == 4 and query.shape[0] == key.shape[0]
        has_own_keys = is_alike and query.shape[1] == key.shape[1]
        if (has_own_keys or (is_alike and enable_gqa)) and self._can_use_flash(query, value, attn_mask):
            self._count_unmasked(query, key, value)
            return aten._scaled_dot_product_flash_attention(query, key, value, dropout_p, is_causal, scale=scale)[0]
        if has_own_keys and _can_use_efficient(query, value):
            if attn_mask is None:
                self._count_unmasked(query, key, value)
            else:
                attn_mask = _aligned(attn_mask).expand(*query.shape[:-1], key.shape[-2])
            return aten._scaled_dot_product_efficient_attention(
                query, key, value, attn_mask, True, dropout_p, is_causal, scale=scale
            )[0]
        return aten._scaled_dot_product_attention_math(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )[0]

    def _can_use_flash(self, query: Any, value: Any, mask: Any) -> bool:
        is_allowed = torch.backends.cuda.flash_sdp_enabled() or torch.backends.cuda.cudnn_sdp_enabled()
        if not (self._has_flash_attention and is_allowed) or mask is not None or query.element_size() >= FP32_BYTES:
            return False
        return bool(query.shape[-1] == value.shape[-1] <= _WIDEST_FLASH_HEAD)

    def _count_unmasked(self, query: Any, key: Any, value: Any) -> None:
        if self._ledger.phase != phases.FORWARD:
            return
        batch, heads, length, _ = query.shape
        repeated = (heads // key.shape[1] - 1) * (key.nbytes + value.nbytes)
        mask = batch * length * key.shape[2] * query.element_size()
        so_far = self.masks
        self.masks = Masks(so_far.calls + 1, max(so_far.repeated_bytes, repeated), max(so_far.mask_bytes, mask))


def _can_use_efficient(query: Any, value: Any) -> bool:
    is_aligned = all(one.shape[-1] * one.element_size() % _EFFICIENT_ALIGNMENT_BYTES == 0 for one in (query, value))
    return bool(is_aligned and query.dtype != torch.float64 and torch.backends.cuda.mem_efficient_sdp_enabled())


def _aligned(mask: Any) -> Any:
    """Returns the mask in rows that start at a multiple of the alignment, which may take a copy."""
    if all(stride % _MASK_ALIGNMENT == 0 for stride in mask.stride()[:-1]) and mask.stride(-1) == 1:
        return mask
    length = mask.shape[-1]
    return torch.nn.functional.pad(mask, (0, _MASK_ALIGNMENT - length % _MASK_ALIGNMENT))[..., :length]


def _attention_scratch(query: Any, key: Any) -> int:
    """Backward sums the query's gradient in 32 bits, and those of shared keys and values once for each head."""
    for_each_head = 2 * key.nbytes * (query.shape[1] // key.shape[1]) if query.shape[1] > key.shape[1] else 0
    return int(FP32_BYTES * query.numel() + for_each_head)


def _reduction_scratch(args: Any, result: Any) -> int:
    """Summing many rows, as for a bias's gradient, stages the partial sums of the GPU's blocks in memory."""
    tensor, dimensions = args[0], args[1] if len(args) > 1 else None
    if (
        not dimensions
        or not tensor.dim()
        or not result.numel()
        or any(one % tensor.dim() == tensor.dim() - 1 for one in dimensions)
    ):
        return 0
    if tensor.numel() // result.numel() < _LEAST_STAGED_ROWS:
        return 0
    return min(int(_STAGED_BYTES * tensor.numel()), _MOST_STAGED_BYTES)


def _dropout(tensor: Any, probability: float, train: bool) -> Any:
    """The GPU's kernel saves a mask of one byte for each element, and the CPU's one of the input's type."""
    if train and 0 < probability < 1 and tensor.numel():
        return aten.native_dropout(tensor, probability, train)[0]
    return aten.dropout.default.decompose(tensor, probability, train)


def _rms_norm(tensor: Any, shape: Sequence[int], weight: Any = None, eps: float | None = None) -> Any:
    if weight is not None and weight.dtype != tensor.dtype:
        return aten.rms_norm.default.decompose(tensor, shape, weight, eps)
    return _FusedRmsNorm.apply(tensor, weight)


class _FusedRmsNorm(torch.autograd.Function):
    """The GPU's kernel saves only its input, whereas the CPU's operators save 32-bit copies."""

    @staticmethod
    def forward(context: Any, tensor: Any, weight: Any) -> Any:
        context.save_for_backward(tensor, weight)
        return torch.empty_like(tensor)

    @staticmethod
    def backward(context: Any, _: Any) -> tuple[Any, ...]:
        saved = zip(context.saved_tensors, context.needs_input_grad, strict=True)
        return tuple(torch.empty_like(tensor) if is_needed else None for tensor, is_needed in saved)

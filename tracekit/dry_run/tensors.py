"""Runs each operator on tensors without data, apart from the small ones whose values are known.

Token ids, masks and positions do not depend on the weights, and a model's code asks about them: whether anything is
padded, or how long the longest sample is. They are really computed, so that it takes the branch that it would.
"""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException, FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode

from tracekit.dry_run import values
from tracekit.dry_run.fakes import CPU, Fakes, tensors_in
from tracekit.dry_run.gpu_kernels import KernelMemory
from tracekit.dry_run.ledger import Ledger
from tracekit.evidence.plan import Assumption
from tracekit.vocabulary import phases

aten = torch.ops.aten

# These bound the RAM and the time that real tensors take. A mask of floats is seldom asked about, and so gets less.
_MOST_KNOWN_INTEGERS, _MOST_KNOWN_FLOATS = 1 << 22, 1 << 16
# A dry run takes about a minute for this many. One pass of a 70B Llama has 25,000.
_MOST_OPERATORS = 400_000
_WITHOUT_VALUES = (aten.empty, aten.empty_strided, aten.empty_like, aten.new_empty, aten.new_empty_strided)
_GROUPED_PRODUCT = getattr(getattr(aten, "_grouped_mm", None), "default", None)  # torch has it from 2.8.
# These take only a type or a shape from their first operand.
_FILLED = (aten.zeros_like, aten.ones_like, aten.full_like, aten.new_zeros, aten.new_ones, aten.new_full)


class DryRunError(Exception):
    """The model cannot be run without data. The arguments are the cause and the remedy."""


def is_small(tensor: Any) -> bool:
    return bool(tensor.numel() <= (_MOST_KNOWN_FLOATS if tensor.is_floating_point() else _MOST_KNOWN_INTEGERS))


class DryTensors(TorchDispatchMode):
    """While this is active, every operator's results are fake or small, and go into the ledger."""

    def __init__(self, ledger: Ledger, kernels: KernelMemory, may_reach_outside: bool) -> None:
        super().__init__()
        self._may_reach_outside = may_reach_outside  # The user's code can use tensors that the model does not hold.
        self.assumptions: dict[str, Assumption] = {}  # There is one of each kind, with the first line that needed it.
        self._ledger, self._kernels = ledger, kernels
        self._fakes = Fakes()
        self._operators = 0
        # These real storages have been written to with values that are not known.
        self._overwritten: weakref.WeakSet[Any] = weakref.WeakSet()
        self._outside: weakref.WeakSet[Any] = weakref.WeakSet()
        self._last_operator: Any = None

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Nothing is compiled in a dry run, and torch's guard against that takes time in every call.

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator is torch.ops.prim.device.default:
            return CPU
        kwargs = kwargs or {}
        self._operators += 1
        if self._operators > _MOST_OPERATORS:
            cause = f"one step runs more than {_MOST_OPERATORS:,} operators"
            raise DryRunError(cause, "Plan a shorter sequence_length, or record the job")
        if kwargs.get("device") is not None:
            kwargs = {**kwargs, "device": CPU}
        operands = list(tensors_in((*args, *kwargs.values())))
        if self._may_reach_outside and self._ledger.phase == phases.FORWARD and operator is not aten.lift_fresh.default:
            self._take_in_outside_tensors(operator, operands)
        result = self._run(operator, args, kwargs, operands)
        self._last_operator = operator
        if not operator.is_view or operator is aten.lift_fresh.default:
            results = list(tensors_in([result]))
            for tensor in results:
                self._ledger.note_result(operator, operands, tensor)
            self._kernels.add_own_memory(operator, args, operands, results)
        return result

    def _take_in_outside_tensors(self, operator: Any, operands: list[Any]) -> None:
        """Counts tensors that the run has not made, such as a loss's targets, and keeps it from changing them."""
        for tensor in operands:
            if isinstance(tensor, FakeTensor) or not tensor.numel():
                continue
            if self._ledger.block_of(tensor) is None:
                if tensor.requires_grad:
                    cause = f"at {self._ledger.site()} it uses a weight that is not one of the module's parameters"
                    raise DryRunError(cause, "Register that layer in the module, or give a module that holds both")
                self._ledger.note_outside(operator, tensor)
                self._outside.add(tensor.untyped_storage())
            if operator._schema.is_mutable and tensor.untyped_storage() in self._outside:
                self._overwritten.add(tensor.untyped_storage())  # A fake then stands in for it.

    def is_known(self, tensor: Any) -> bool:
        if isinstance(tensor, FakeTensor) or tensor.device != CPU:
            return False
        return tensor.untyped_storage() not in self._overwritten

    def _run(self, operator: Any, args: Any, kwargs: Any, operands: list[Any]) -> Any:
        if operator.is_view and not isinstance(args[0], FakeTensor):
            return operator(*args, **kwargs)
        if operator is aten.embedding.default and self.is_known(args[1]):
            _check_lookup(*args[:2])
        if operator.overloadpacket is aten._ctc_loss_backward:  # torch has no fake form of it.
            return self._fakes.run(aten.empty_like.default, (args[1],), {})
        if operator is _GROUPED_PRODUCT and args[0].dtype != torch.bfloat16:
            return values.grouped_product(args, self._fakes.run)
        are_known = all(map(self.is_known, operands))
        try:
            result = self._fakes.run(operator, args, kwargs)
        except (DataDependentOutputException, DynamicOutputShapeException):
            if are_known:
                return operator(*args, **kwargs)
            return self._with_assumed_values(operator, args, kwargs)
        if operator.overloadpacket in _WITHOUT_VALUES:
            return result
        if are_known and all(map(is_small, (*operands, *tensors_in([result])))):
            return values.computed(operator, args, kwargs)
        if operator.overloadpacket in _FILLED and is_small(result) and not result.is_floating_point():
            return operator(torch.empty(result.shape, dtype=result.dtype), *args[1:], **kwargs)
        if operator.overloadpacket in values.CHOOSING and is_small(indices := list(tensors_in([result]))[-1]):
            return self._with_even_choices(operator, args, result, indices)
        return self._after_writing(operator, args, kwargs, result) if operator._schema.is_mutable else result

    def _after_writing(self, operator: Any, args: Any, kwargs: Any, result: Any) -> Any:
        """Forgets the values of real tensors that a fake operator wrote to, and returns those in place of its own."""
        written = [
            args[position] if position < len(args) else kwargs.get(argument.name)
            for position, argument in enumerate(operator._schema.arguments)
            if argument.alias_info and argument.alias_info.is_write
        ]
        for tensor in tensors_in(written):
            if not isinstance(tensor, FakeTensor):
                self._overwritten.add(tensor.untyped_storage())
        returns = operator._schema.returns
        return written[0] if len(returns) == 1 and returns[0].alias_info else result

    def _with_even_choices(self, operator: Any, args: Any, result: Any, indices: Any) -> Any:
        """Gives values to the indices that an operator such as topk picks, since a router's decide later shapes."""
        if indices.is_floating_point() or not args[0].is_floating_point():
            return result
        self._assume(values.EVEN_CHOICES)
        even = values.even_choices(operator, args, indices)
        return (*result[:-1], even) if isinstance(result, tuple) else even

    def _with_assumed_values(self, operator: Any, args: Any, kwargs: Any) -> Any:
        """Answers an operator whose result, or its shape, depends on values that are not known."""
        if operator.overloadpacket in values.READING:
            self._assume(values.VALUE_READ)
            return values.read(operator, args[0], self._last_operator)
        if operator.overloadpacket is aten._ctc_loss and all(map(self.is_known, tensors_in(args[2:]))):
            return values.ctc_loss(args, self._fakes.run)
        if operator.overloadpacket not in values.SELECTING:
            cause = f"at {self._ledger.site()} a shape depends on the data ({operator._schema.name})"
            raise DryRunError(cause, "Record a short run of the job instead")

        def count_selected(mask: Any) -> int:
            if self.is_known(mask):
                return int(mask.count_nonzero())
            self._assume(values.ALL_SELECTED)
            return int(mask.numel())

        return values.selected(operator, args, count_selected, self._fakes.run)

    def _assume(self, assumption: Assumption) -> None:
        if assumption.text not in self.assumptions:
            text = assumption.text.format(site=self._ledger.site())
            self.assumptions[assumption.text] = Assumption(text, assumption.rules_out_a_fit)


def _check_lookup(table: Any, indices: Any) -> None:
    """Refuses a lookup past the end of a table, which a fake tensor would let pass and a GPU would not."""
    if indices.numel() and is_small(indices) and int(indices.max()) >= table.shape[0]:
        cause = f"it looks up position or token {int(indices.max()):,} in a table of {table.shape[0]:,}"
        raise DryRunError(cause, "Give a shorter sequence_length")

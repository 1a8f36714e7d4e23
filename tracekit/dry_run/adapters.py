"""LoRA, by peft's own code, and a stand-in for bitsandbytes' 4-bit layers, whose kernels need a GPU."""

from __future__ import annotations

from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from tracekit.dry_run.tensors import DryRunError

# bitsandbytes keeps a 32-bit scale for each block of so many weights, without double quantisation.
_BLOCK_WEIGHTS = 64


def add_lora(model: Any, rank: int, dtype: Any) -> None:
    """Adds adapters of this type to every linear layer but the output's, and freezes all else."""
    import peft

    with torch.device("meta"):  # peft changes the model in place, and its wrapper only passes calls on.
        peft.get_peft_model(model, peft.LoraConfig(r=rank, target_modules="all-linear"))
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data = weight.data.to(dtype)


def keep_inputs_of_frozen_layers(model: Any) -> None:
    """ZeRO-3's own linear function saves its input, even where no weight's gradient will need it."""
    for module in model.modules():
        if isinstance(module, torch.nn.Linear) and not module.weight.requires_grad:
            module.register_forward_hook(lambda _, inputs, output: _SavesInput.apply(output, inputs[0]))


class _SavesInput(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, output: Any, layers_input: Any) -> Any:
        context.save_for_backward(layers_input)
        context.mark_dirty(output)  # It is handed on as it is, and not as a view.
        return output

    @staticmethod
    def backward(context: Any, gradient: Any) -> tuple[Any, None]:
        return gradient, None


def quantise(model: Any) -> None:
    """Puts the layer under each adapter in 4 bits."""
    adapted = [one for one in model.modules() if isinstance(getattr(one, "base_layer", None), torch.nn.Linear | Conv1D)]
    if not adapted:
        raise DryRunError("it has no linear layer to quantise", "Leave quantization out")
    for module in adapted:
        module.base_layer = FourBitLinear(module.base_layer)
        # peft's 4-bit adapters leave their input to autocast.
        module.cast_input_dtype_enabled = False


class FourBitLinear(torch.nn.Module):
    """Holds two weights in a byte, and unpacks them for each product, in forward and again in backward."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.shape = layer.weight.shape if isinstance(layer, torch.nn.Linear) else layer.weight.shape[::-1]
        self.dtype = layer.weight.dtype
        count = layer.weight.numel()
        packed = torch.empty(-(-count // 2), dtype=torch.uint8, device="meta")
        self.weight = torch.nn.Parameter(packed, requires_grad=False)
        self.register_buffer("scales", torch.empty(-(-count // _BLOCK_WEIGHTS), dtype=torch.float32, device="meta"))
        self.bias = layer.bias

    def unpacked(self) -> Any:
        return self.weight.new_empty(self.shape, dtype=self.dtype)

    def forward(self, tensor: Any) -> Any:
        return _FourBitProduct.apply(tensor.to(self.dtype), self).to(tensor.dtype)


class _FourBitProduct(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Any, layer: FourBitLinear) -> Any:
        context.layer = layer
        return torch.nn.functional.linear(tensor, layer.unpacked(), layer.bias)

    @staticmethod
    def backward(context: Any, gradient: Any) -> tuple[Any, None]:
        return gradient @ context.layer.unpacked().to(gradient.dtype), None

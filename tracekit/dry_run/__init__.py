"""Runs a model's own training step on tensors without data, and writes down what a GPU would allocate for it.

`step.dry_run` is the entry point, and this package alone needs the `plan` extra.

1. `setup` has `models` build the model with no weights, `adapters` add LoRA and 4-bit layers, and `batches` make its
   inputs. `loop` then trains it.
2. `tensors` runs each operator without data. `values` has what is assumed where the code reads a value.
3. Those tensors are the CPU's, since a CPU build of torch has no others. `gpu_kernels` and `autocast` make the choices
   that torch would make on a GPU.
4. `ledger` notes each block with its stack, module, shape and type, and `repeats` copies the first step for later ones.

It is one process with AdamW. The predictor adds the ranks, ZeRO, FSDP, another optimizer and a fused loss.
"""

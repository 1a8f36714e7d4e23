"""DeepSpeed's words for the fixes that other frameworks have too."""

SPELLINGS = {
    "gather-to-the-host": (
        "let DeepSpeed gather layer by layer to the host: set stage3_gather_16bit_weights_on_model_save to true, and "
        "call engine.save_16bit_model(folder) on every rank"
    ),
    "save-shards": "save the shards with engine.save_checkpoint(folder), and join them later with zero_to_fp32.py",
    "gather-in-pieces": "give GatheredParameters one module at a time, not the whole model<, at {line}>",
    "smaller-micro-batch": (
        "lower the batch size< from {present}> in your loader and in train_micro_batch_size_per_gpu, and "
        "raise gradient_accumulation_steps to match"
    ),
    "fewer-streams": "use fewer CUDA streams (overlap_comm): each has a cache of its own",
    "more-cores": "give each rank more cores: set OMP_NUM_THREADS<, or launch with {binding}>",
    "equal-cores": "give every rank the same cores: set OMP_NUM_THREADS<, or launch with {binding}>",
    "optimizer-on-gpu": (
        'if its state fits on the GPU, set zero_optimization.offload_optimizer.device to "none" (a script '
        "that builds DeepSpeedCPUAdam must switch to FusedAdam too)"
    ),
    "check-the-link": "check the PCIe link< ({link_query})>, and keep ranks on the cores near their GPUs<: {binding}>",
    "overlap-copies": "copy on a stream of its own with non_blocking=True, and set overlap_comm to true",
    "skip-fewer-steps": (
        "judge speed and memory by later steps; to skip fewer, lower fp16.initial_scale_power or use bf16"
    ),
}

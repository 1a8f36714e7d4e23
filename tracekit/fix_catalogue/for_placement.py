"""Fixes for work and weights that are on the host, while the GPU waits for them."""

from tracekit.fix_catalogue.fix import FixKind

COMPUTE_ON_THE_GPU = FixKind(
    "compute-on-the-gpu",
    "run {operator} on the GPU: give the device where its tensors are made, or move them there first",
)
COMPUTE_IN_THE_LOADER = FixKind(
    "compute-in-the-loader", "if it prepares the batch, move it into the dataset, so that the loader's workers run it"
)

KEEP_WEIGHTS_ON_THE_GPU = FixKind(
    "keep-weights-on-the-gpu",
    "keep as many of the weights on the GPU as fit: allow it more in device_map and max_memory, or turn the pipeline's "
    "CPU offload off",
)
MAKE_THE_WEIGHTS_FIT = FixKind(
    "make-the-weights-fit", "if they do not fit, quantise them or spread them over more GPUs"
)
SHARE_THE_UPLOADS = FixKind(
    "share-the-uploads", "if there is room, run larger batches: a pass uploads the same weights whatever its batch"
)

"""TensorFlow, where a PyTorch job imports it for data or for logging. It takes nearly all of each GPU as it starts."""

from tracekit.frameworks.framework import Framework, Signature
from tracekit.vocabulary.edits import variable, worded

FRAMEWORK = Framework(
    name="TensorFlow",
    signature=Signature(file=r"(^|/)tensorflow/python/"),
    log_marks=("tensorflow/core/common_runtime/gpu", "tensorflow/stream_executor/"),
    spellings={
        "look-in-nvidia-smi": worded(
            "keep TensorFlow from taking the whole GPU, and look in {monitor} for anything else",
            variable("TF_FORCE_GPU_ALLOW_GROWTH=true"),
        ),
    },
)

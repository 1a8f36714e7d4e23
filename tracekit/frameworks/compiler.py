"""torch.compile, and the CUDA graphs that it makes."""

from tracekit.frameworks.framework import Framework, Patterns, Signature
from tracekit.vocabulary.edits import script, worded
from tracekit.vocabulary.frameworks import CUDA_GRAPHS

# The compiler chooses what a pass saves, and its generated code carries the frames of the original source.
TORCH_COMPILE = Framework(
    name="torch.compile",
    signature=Signature(file=r"torch/_inductor/output_code\.py", operator="CompiledFunction|Torch-Compiled Region.*"),
    patterns=Patterns(
        library_files="torchinductor_",
        compiled_backward_calls=r"torch/_functorch/_aot_autograd/runtime_wrappers\.py:(backward|_backward_impl)$",
    ),
    spellings={
        "checkpointing": worded(
            "let the compiler recompute more",
            script("import torch._functorch.config", "before the first pass"),
            script("torch._functorch.config.activation_memory_budget = 0.5", "before the first pass"),
        ),
        "fewer-launches": "launch fewer kernels: remove the compiled model's graph breaks, or use CUDA graphs",
    },
    unmodelled_keys=("checkpointing",),
)


# The graphs that a script captures itself show only by their private pools.
COMPILED_CUDA_GRAPHS = Framework(
    name=CUDA_GRAPHS,
    signature=Signature(file=r"torch/_inductor/cudagraph_trees\.py"),
    spellings={
        "fewer-graphs": worded(
            "pad the inputs to fewer shapes, or compile without CUDA graphs",
            script('mode="max-autotune-no-cudagraphs"', "in torch.compile"),
        ),
    },
    # The allocator's model has no private pools.
    unmodelled_keys=("expandable_segments", "max_split_size_mb"),
)

"""Recognises by their names the kernels of NCCL and other libraries that move data between GPUs."""

from __future__ import annotations

import polars as pl

from tracekit.vocabulary import collectives

# The name of a kernel or an operator tells its kind of collective. The first of these that matches gives the kind.
WORDS_OF_KIND = {
    collectives.BARRIER: "barrier",
    collectives.REDUCE_SCATTER: "reduce_?scatter|userbuffers.*_rs",
    collectives.ALL_REDUCE: "all_?reduce|cross_device_reduce|quickreduce",
    collectives.ALL_GATHER: "all_?gather|fcollect|userbuffers.*_ag",
    # Experts' tokens go out in a dispatch, and come back in a combine.
    collectives.ALL_TO_ALL: "all_?to_?all|all2all|a2a|dispatch|combine|ep::",
    collectives.BROADCAST: "broadcast",
    collectives.SEND_RECV: "send|recv|ptop|p2p",
    collectives.REDUCE: "reduce",
}

# Each of these is enough to tell that a kernel communicates. They match its name with its namespaces, and without its
# arguments. Many words above are not enough: attention has a combine kernel, and a sum is a reduce kernel.
_COMMUNICATION_KERNELS = (
    # The kernel belongs to a library that does nothing else.
    r"(^|::)(nccl|rccl|msccl|oneccl|xccl|hccl|uccl|pplx|mori::|k?userbuffers)",
    r"nvshmem|rocshmem|symmetric_memory::",
    # DeepEP and its ports keep their kernels in such a namespace, under whichever outer one.
    r"(^|::)((deep_?|hybrid_?)?ep|(inter|intra)node\w*)::",
    # The kernel is named for a collective, as custom all-reduces and those on symmetric memory are.
    r"all_?reduce|all_?gather|reduce_?scatter|all_?to_?all|all2all|cross_device_reduce|quickreduce|multimem_",
    r"(^|::|_|moe)a2a",
    # These have no namespace: MoRI's exchange of tokens, that of pplx-kernels, and NVSHMEM's collectives.
    r"^ep_?(dispatch|combine)|^(dispatch|combine)kernel$|_on_stream_kernel",
)
# Inductor names a kernel after the graph's nodes, collectives among them, and a fused product mostly computes.
_COMPUTE_KERNELS = r"^triton_(poi|red|per|tem|for)_|gemm|matmul"


def communicates(name: pl.Expr) -> pl.Expr:
    """Tells whether the kernel of each name moves data between GPUs, or waits for another GPU."""
    own_name = name.str.replace(r"^void ", "").str.replace(r"[(<].*", "").str.to_lowercase()
    return own_name.str.contains("|".join(_COMMUNICATION_KERNELS)) & ~own_name.str.contains(_COMPUTE_KERNELS)

"""Rules for the workspaces of cuBLAS and hipBLAS, which look like a matrix product's output in the history."""

from __future__ import annotations

import polars as pl

from tracekit.allocator.sizes import CUBLAS_WORKSPACES
from tracekit.frameworks.predicates import (
    FOLLOWS_IN_CALL,
    FREED_IN_BACKWARD,
    IN_BACKWARD,
    IN_FORWARD,
    INTERRUPTED,
    NEVER_FREED,
    PASSES_SEEN,
    RECORDED,
    SIZE,
)
from tracekit.frameworks.rule import CategoryRule, Evidence
from tracekit.units import MIB
from tracekit.vocabulary.categories import WORKSPACE

_CUBLAS_LT = MIB
_HIPBLAS_LT = 76 * MIB
_MI300 = 128 * MIB
# These are too like activations to be trusted in a pass that was cut short.
_ROCM = (_HIPBLAS_LT, _MI300)
_MATRIX_PRODUCT = r"aten::(mm|bmm|addmm|baddbmm|_scaled_mm|_grouped_mm|_int_mm|mv|addmv|dot)"


def _first_of_its_kind(evidence: Evidence) -> pl.Expr:
    """Matches the first lasting block of a workspace's size in each kind of pass and on each stream."""

    def sized(*sizes: int) -> pl.Expr:
        return pl.any_horizontal(SIZE.is_between(size, size + evidence.slack(size)) for size in sizes)

    in_product = evidence.under(_MATRIX_PRODUCT) & ~evidence.under("aten::(empty|empty_strided|resize_|clone)")
    stays = NEVER_FREED | ((PASSES_SEEN > 1) & ~FREED_IN_BACKWARD)  # Lightning drops them as it ends
    candidate = (IN_FORWARD | IN_BACKWARD) & stays & (in_product | ~evidence.under("aten::.*").any())
    # The product's output is allocated first. Having outlasted whole passes is proof enough without that.
    candidate &= FOLLOWS_IN_CALL | (PASSES_SEEN > 1) | ~RECORDED
    # Each thread and stream has its own, and they are made in the capture's first pass of each kind.
    candidate &= pl.col("micro_step") <= 0
    main = evidence.first(candidate & (sized(*CUBLAS_WORKSPACES) | (sized(*_ROCM) & ~INTERRUPTED)), "phase", "stream")
    return main | evidence.first(candidate & sized(_CUBLAS_LT) & (~INTERRUPTED | main.shift()), "phase", "stream")


RULES = (
    CategoryRule(
        "workspace.site",
        WORKSPACE,
        "A C++ frame names the function that makes cuBLAS's workspace.",
        lambda evidence: evidence.under(r".*(setWorkspaceForHandle|get(New|CUDABlasLt)\w*Workspace).*"),
    ),
    CategoryRule(
        "workspace.per-product",
        WORKSPACE,
        "hipBLASLt's workspace, made after a matrix product's output and gone with the call.",
        lambda evidence: (
            evidence.under(_MATRIX_PRODUCT)
            & evidence.freed_under(_MATRIX_PRODUCT)
            & FOLLOWS_IN_CALL
            & (SIZE == _HIPBLAS_LT)
        ),
    ),
    CategoryRule(
        "workspace.first-product",
        WORKSPACE,
        "The first block of a library's default workspace size that a forward or backward pass makes and keeps.",
        _first_of_its_kind,
    ),
)

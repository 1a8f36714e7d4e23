"""Library workspaces. They come from the caching allocator and look like a matrix product's output."""

from __future__ import annotations

import polars as pl

from tracekit.allocator import CUBLAS_WORKSPACES
from tracekit.categories import WORKSPACE
from tracekit.rules.categories import rule as r
from tracekit.rules.categories.rule import CategoryRule, Evidence
from tracekit.units import MIB

_CUBLAS_LT = MIB
_ROCM = (76 * MIB, 128 * MIB)  # hipBLASLt; MI300. Too like activations to be trusted in a pass cut short
_MATRIX_PRODUCT = r"aten::(mm|bmm|addmm|baddbmm|_scaled_mm|_grouped_mm|_int_mm|mv|addmv|dot)"


def _first_of_its_kind(e: Evidence) -> pl.Expr:
    def sized(*sizes: int) -> pl.Expr:
        return pl.any_horizontal(r.SIZE.is_between(size, size + e.slack(size)) for size in sizes)

    in_product = e.under(_MATRIX_PRODUCT) & ~e.under("aten::(empty|empty_strided|resize_|clone)")
    stays = r.NEVER_FREED | ((r.PASSES_SEEN > 1) & ~r.FREED_IN_BACKWARD)  # Lightning drops them as it ends
    candidate = (r.IN_FORWARD | r.IN_BACKWARD) & stays & (in_product | ~e.under("aten::.*").any())
    # The product's output is allocated first. Having outlasted whole passes is proof enough without that.
    candidate &= r.FOLLOWS_IN_CALL | (r.PASSES_SEEN > 1) | ~r.RECORDED
    # Each thread and stream has its own, and they are made in the capture's first pass of each kind.
    candidate &= pl.col("micro_step") <= 0
    main = e.first(candidate & (sized(*CUBLAS_WORKSPACES) | (sized(*_ROCM) & ~r.INTERRUPTED)), "phase", "stream")
    return main | e.first(candidate & sized(_CUBLAS_LT) & (~r.INTERRUPTED | main.shift()), "phase", "stream")


RULES = (
    CategoryRule(
        "workspace.site",
        WORKSPACE,
        "A C++ frame names the function that makes cuBLAS's workspace.",
        lambda e: e.under(r".*(setWorkspaceForHandle|get(New|CUDABlasLt)\w*Workspace).*"),
    ),
    CategoryRule(
        "workspace.per-product",
        WORKSPACE,
        "hipBLASLt's workspace, made after a matrix product's output and gone with the call.",
        lambda e: e.under(_MATRIX_PRODUCT) & e.freed_under(_MATRIX_PRODUCT) & r.FOLLOWS_IN_CALL & (_ROCM[0] == r.SIZE),
    ),
    CategoryRule(
        "workspace.first-product",
        WORKSPACE,
        "The first block of a library's default workspace size that a forward or backward pass makes and keeps.",
        _first_of_its_kind,
    ),
)

"""The tables of kernels and collectives."""

import polars as pl
import pytest
from pytest import approx

import tracekit
from tests.builders import FIXTURES
from tests.queued import Queued, inputs, queued
from tests.timed import diffed, message
from tracekit.timing.kernels import describe

FLASH = "aten::_scaled_dot_product_flash_attention"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("nvjet_sm90_tst_256x128_64x4_1x2_h_bz_coopA_TNT", (None, "matmul", "bfloat16")),
        ("ampere_fp16_s16816gemm_fp16_128x128_ldg8_f2f_tn", (None, "matmul", "float16")),
        ("sm80_xmma_gemm_f32f32_tf32f32_f32_nn_n", (None, "matmul", "tf32")),
        ("Cijk_Ailk_Bljk_BBS_BH_MT128x128x32", (None, "matmul", "bfloat16")),
        ("volta_scudnn_128x64_relu_interior_nn_v1", (None, "convolution", "float32")),
        ("triton_poi_fused_add_mul_3", (None, "elementwise", None)),
        ("my_own_kernel", (None, "other", None)),
        (
            "void cutlass::Kernel2<cutlass_80_simt_sgemm_64x64_8x5_nn_align1>(Params)",
            ("cutlass_80_simt_sgemm_64x64_8x5_nn_align1", "matmul", "float32"),
        ),
        (
            "void pytorch_flash::flash_fwd_kernel<Flash_fwd_kernel_traits<64, cutlass::bfloat16_t> >(Params)",
            ("flash_fwd_kernel", "attention", "bfloat16"),
        ),
        (
            "void at::native::vectorized_elementwise_kernel<4, at::native::BinaryFunctor<c10::Half, c10::Half, "
            "at::native::binary_internal::MulFunctor<float> > >(int)",
            ("vectorized_elementwise_kernel[MulFunctor, Half]", "elementwise", None),
        ),
        (
            "void at::native::(anonymous namespace)::cunn_SoftMaxForward<4, float>(float*)",
            ("cunn_SoftMaxForward", "softmax", None),
        ),
    ],
)
def test_a_kernels_name_is_shortened_and_classed(name, expected):
    assert describe(name) == (expected[0] or name, *expected[1:])


def kernels_of(work, folder):
    def step(trace):
        work(trace)
        trace.wait()

    return queued(step).analyze(folder).kernels


def test_kernels_are_summed_by_name_and_operator_for_a_mean_step(tmp_path):
    def work(trace):
        for operator, length in (("aten::linear", 3), ("aten::linear", 5), ("aten::mm", 4)):
            trace.run(length, operator)
        trace.send(1, "HtoD", stream=9)
        trace.all_reduce(2)

    assert kernels_of(work, tmp_path).select(
        "kernel", "class", "operator", "calls", "device_ms", "critical_ms"
    ).rows() == [
        ("gemm", "matmul", "aten::linear", 2, 8, 8),
        ("gemm", "matmul", "aten::mm", 1, 4, 4),
        ("ncclDevKernel_AllReduce", "communication", "c10d::allreduce_", 1, 2, 0),
        ("Memcpy HtoD (Pinned -> Device)", "memory", "aten::copy_", 1, 1, 0),
    ]


def attention(causal):
    heads = [2, 10, 1000, 100]
    return inputs(heads, heads, heads, **{"Concrete Inputs": ["", "", "", "0.", causal, "False", ""]})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("operator", "given", "flops"),
    [
        ("aten::mm", inputs([1000, 2000], [2000, 500]), 2e9),
        ("aten::addmm", inputs([500], [1000, 2000], [2000, 500]), 2e9),
        ("aten::bmm", inputs([4, 1000, 2000], [4, 2000, 500]), 8e9),
        (FLASH, attention("False"), 8e9),
        (FLASH, attention("True"), 4e9),
        (FLASH, inputs(*[[2, 10, 1000, 100]] * 3), None),
        ("aten::mm", None, None),
        ("aten::mm", inputs([], [[1]]), None),
    ],
)
def test_the_rate_of_a_product_comes_from_its_shapes_or_is_left_out(tmp_path, operator, given, flops):
    table = kernels_of(lambda trace: trace.run(1, operator, inputs=given), tmp_path)
    assert table["tflop_per_s"].item() == (flops and approx(flops / 1e9))


@pytest.mark.slow
def test_no_real_product_is_faster_than_its_gpu():
    products = tracekit.analyze(FIXTURES / "zero3-nostack").kernels.filter(pl.col("class") == "matmul")
    # An H200 does 989 dense TFLOP/s in 16 bits.
    assert 0 < products["tflop_per_s"].max() < 989


def test_a_diff_shows_the_kernels_that_changed(tmp_path):
    def running(name, length):
        return queued(lambda trace: (trace.run(10, name="same"), trace.run(length, name=name), trace.wait()))

    result = diffed(tmp_path, running("fast", 5), running("slow", 50))
    assert result.kernels.rows()[:2] == [("slow", 0, 1, 0, 50, 50), ("fast", 1, 0, 5, 0, -5)]
    assert [row["kernel"] for row in result.to_dict()["time"]["by_kernel"]] == ["slow", "fast"]
    assert "slow" in str(result).partition("Largest changes by kernel")[2]


def test_a_kernel_that_one_summary_has_no_room_for_is_not_said_to_be_gone(tmp_path):
    def running(new):
        def work(trace):
            for index in range(100):
                trace.run(1 + index / 100, name=f"old_{index}")
            for index in range(new):
                trace.run(50, name=f"new_{index}")
            trace.wait()

        return queued(work, count=1)

    table = diffed(tmp_path, running(0), running(2)).kernels
    assert table.filter(pl.col("delta_ms").abs() > 1e-6)["kernel"].to_list() == ["new_0", "new_1"]


def test_a_collective_on_the_host_is_in_the_table_with_its_bytes(tmp_path):
    def work(trace):
        trace.run(1)
        trace.wait()
        with trace.inside("gloo:all_reduce", "user_annotation", thread=5, **inputs([1000], element="float")):
            trace.idle(10)

    table = queued(work).analyze(tmp_path).collectives
    assert table.select("kind", "message_bytes", "exposed_ms").rows() == [("all_reduce", 4000, 10)]


@pytest.mark.parametrize(
    ("name", "kind", "rate"), [("allreduce", "all_reduce", 60), ("_allgather_base", "all_gather", 30)]
)
def test_one_ranks_collectives_have_a_bus_rate_and_no_waiting(tmp_path, name, kind, rate):
    def work(trace):
        trace.all_reduce(10, **message(name, 10**8))
        trace.run(4)
        trace.wait()

    row = queued(work).analyze(tmp_path).collectives.row(0, named=True)
    assert (row["kind"], row["group"], row["group_size"], row["message_bytes"]) == (kind, "0", 4, 4 * 10**8)
    assert (row["bus_gb_per_s"], row["overlapped_ms"], row["exposed_ms"]) == approx((rate, 4, 6))
    assert (row["waiting_ms"], row["transfer_ms"]) == (None, None)


def save_ranks(folder, lengths):
    """Each rank's step holds collectives of these lengths. The ranks' clocks are an hour apart."""
    for rank, own in enumerate(lengths):
        trace = Queued(rank, len(lengths))
        trace.now += rank * 3_600_000
        trace.repeat(
            lambda trace, own=own: [
                (trace.all_reduce(one, **message("allreduce", 10**8, 2)), trace.wait()) for one in own
            ]
        )
        trace.save(folder, f"rank{rank}.json")
    return tracekit.analyze(folder, jobs=1)


@pytest.mark.slow
def test_each_call_is_divided_into_waiting_and_transfer_whatever_the_clocks_say(tmp_path):
    table = save_ranks(tmp_path, [(10, 50), (30, 10)]).collectives
    assert table.select("rank", "waiting_ms", "transfer_ms", "bus_gb_per_s").rows() == [
        approx((0, 40, 20, 40)),
        approx((1, 20, 20, 40)),
    ]


@pytest.mark.slow
def test_ranks_with_different_numbers_of_calls_are_not_matched(tmp_path):
    assert save_ranks(tmp_path, [(10, 50), (30,)]).collectives["waiting_ms"].to_list() == [None, None]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["kernels", "collectives", "critical_path"])
def test_each_table_is_exported_and_is_empty_without_a_trace(tmp_path, cli, name):
    path = queued(lambda trace: (trace.all_reduce(10), trace.wait())).save(tmp_path)
    assert cli("export", path, "--table", name, "-o", tmp_path / "out.parquet").exit_code == 0
    table = getattr(tracekit.analyze(path), name)
    assert table.height and pl.read_parquet(tmp_path / "out.parquet").equals(table)
    assert getattr(tracekit.analyze(FIXTURES / "oom-buckets"), name).equals(table.clear())

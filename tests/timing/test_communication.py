"""Kernels that communicate are told from those that compute, whatever their library."""

import pytest

from tests.builders import findings, first_device
from tests.queued import queued


def analysed(folder, kernel):
    def work(trace):
        trace.run(1, "aten::linear")
        trace.run(99, "MoELayer", name=kernel)
        trace.wait()

    return queued(work).analyze(folder)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernel", "kind"),
    [
        ("void dpsk::ep::internode::dispatch<false, 4>(int4*, float*)", "all_to_all"),
        ("void dpsk::ep::internode::combine_ll<3, 10, 7168>(void*)", "all_to_all"),
        ("void dpsk::ep::internode::cached_notify<false>(int, int)", "all_to_all"),
        ("void deep_ep::intranode::notify_dispatch<8>(int const*)", "all_to_all"),
        ("void primus_turbo::deep_ep::intranode::cached_notify_combine<8>(void**)", "all_to_all"),
        ("void hybrid_ep::combine_kernel<4>(hybrid_ep::combine_kernel_param_t)", "all_to_all"),
        ("void (anonymous namespace)::dispatchKernel<10u, true, true>(int*)", "all_to_all"),
        ("void tensorrt_llm::kernels::moe_comm::moeA2ADispatchKernel<8>(int const*)", "all_to_all"),
        ("EpCombineInterNodeV1Kernel_bf16", "all_to_all"),
        ("void barrier_on_stream_kernel_threadgroup<(threadgroup_t)1>(int, int)", "barrier"),
        ("c10d::symmetric_memory::barrier_kernel(unsigned int**, int, int, int, unsigned long)", "barrier"),
        ("c10d::symmetric_memory::wait_signal_kernel(unsigned int**, int)", "other"),
        ("_multimem_all_gather_kernel", "all_gather"),
        ("void userbuffers_fp16_sum_inplace_gpu_rr_rs<2>(int, int)", "reduce_scatter"),
        ("void userbuffers_fp16_sum_inplace_gpu_rw_ag<2>(int, int)", "all_gather"),
        ("kuserbuffers_pushrecv(int, int, int*, int*)", "send_recv"),
        ("ncclSymkDevKernel_AllGather_STMC", "all_gather"),
        ("void mscclpp::executionKernel<__half>(int, __half*)", "other"),
        ("mscclKernel_Sum", "other"),
        ("rcclGenericKernel<2>", "other"),
        ("void vllm::cross_device_reduce_1stage<half>()", "all_reduce"),
    ],
)
def test_a_kernel_that_moves_data_between_gpus_is_communication(tmp_path, kernel, kind):
    analysis = analysed(tmp_path, kernel)
    parts = first_device(analysis)["time"]["by_part"]
    assert (parts["compute"], parts["communication"]) == (1, 99)
    assert analysis.collectives["kind"].to_list() == [kind]


@pytest.mark.slow
@pytest.mark.parametrize(
    "kernel",
    [
        "void flash::flash_fwd_splitkv_combine_kernel<Traits, 4>(Params)",
        "void at::native::reduce_kernel<512, 1>(ReduceOp<float>)",
        "void cub::DeviceScanKernel<cub::DispatchScan<int>::Policy>(int*)",
        "void step::update_kernel<float>(float*)",
        "void sweep::scatter<deep_ep::Config>(ncclDevComm*)",
        "fused_moe_kernel",
        "triton_poi_fused_all_gather_into_tensor_3",
        "triton_7a2a41",
        "void flux::all_gather_gemm_kernel<128>(Params)",
    ],
)
def test_a_kernel_with_a_like_name_computes(tmp_path, kernel):
    assert first_device(analysed(tmp_path, kernel))["time"]["by_part"]["compute"] == 100


def test_a_step_that_waits_for_its_experts_tokens_gets_advice_on_the_all_to_all(tmp_path):
    found = findings(analysed(tmp_path, "void dpsk::ep::internode::combine<false>(int4*)"))["exposed-communication"]
    assert "all-to-all" in found["fix"].splitlines()[0]

"""Every line that a fix tells a user to paste is run, in those words, against the library that it names."""

import json
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest

from tests.applied.launch import RANKS, require_libraries, run_module
from tests.applied.wordings import all_wordings, code_in

LINES = sorted({(wording.fix, line) for wording in all_wordings() for line in wording.lines})
# trials/on_gpu.py runs these where there is a GPU.
NEEDS_A_GPU = {
    r"torch\.cuda\.|torch\.autocast\(\"cuda\"": "they call CUDA",
    r"^(CUDA_|NCCL_|PYTORCH_CUDA_|nvidia-smi )": "only NVIDIA's driver and libraries read them",
    r"non_blocking|tensor\.pin_memory|(DataLoader|Policy)\(pin_memory": "only a GPU's driver can pin memory",
    r"cache_implementation|FullStateDictConfig": "they move tensors from a GPU to the host",
}
# Of LLaMA-Factory 0.9.5, axolotl 0.21 and ms-swift 4.6, those that need no GPU were run once, and the rest parsed, as
# were Megatron 0.21's. TensorFlow's variable is what cured two public failures.
_OF_OTHER_LIBRARIES = {
    r"^(LLaMA-Factory|axolotl|ms-swift|Megatron|TensorFlow): ": "the tests' libraries are too new for them"
}
# No test runs these lines, or the lines of these fixes.
NEEDS_ANOTHER_MACHINE = {
    r"^(AMD_|TORCH_ROCM_)": "they need an AMD GPU, and are quoted from torch's own messages",
    r"bnb_|bitsandbytes|liger": "the tests have neither library, since both are made for a GPU",
    r"^max_model_len=": "it is vLLM's, and is quoted from that library's own message",
    r"^(more-shared-memory$|dmesg|--mem)": "they need Docker, the kernel's log or Slurm",
    r"^(optimizer-on-nvme|overlap-the-disk)$": "offload to NVMe needs libaio and a disk that takes O_DIRECT",
    **_OF_OTHER_LIBRARIES,
}
# These are no part of a library that the tests have.
OTHER_NAMES = {
    *("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ZE_AFFINITY_MASK", "ASCEND_RT_VISIBLE_DEVICES"),
    *("OMP_NUM_THREADS", "CORES_OF_A_RANK", "PYTORCH_ALLOC_CONF"),
    *("gpu_memory_utilization", "max_model_len", "tensor_parallel_size"),  # These are vLLM's.
}


def is_among(excuses, *texts):
    return any(re.search(pattern, text) for pattern in excuses for text in texts)


def run_trials(folder, ranks, *modules, on_gpu=False):
    texts = sorted({(wording.fix, wording.lines) for wording in all_wordings() if wording.lines})
    (folder / "wordings.json").write_text(json.dumps(texts))
    return run_module("tests.applied.trials", folder, ranks, *modules, on_gpu=on_gpu)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    require_libraries()
    alone = run_trials(
        tmp_path_factory.mktemp("alone"), 1, "of_torch", "of_holders", "of_transformers", "of_diffusers", "of_lightning"
    )
    return alone + run_trials(tmp_path_factory.mktemp("ranks"), RANKS, "of_ranks", "of_deepspeed")


def assert_was_run(results, fix, line):
    own = [result for result in results if result["fix"] == fix]
    assert not (errors := [result["error"] for result in own if result["error"]]), errors[0]
    models = {result["model"] for result in own if line in result["ran"]}
    assert len(models) > 1 or None in models, f"add a trial of {line} to tests/applied/trials/, on two kinds of model"


@pytest.mark.parametrize(
    ("fix", "line"), [pair for pair in LINES if not is_among(NEEDS_A_GPU | NEEDS_ANOTHER_MACHINE, *pair)]
)
def test_a_job_trains_and_resumes_with_the_line(results, fix, line):
    assert_was_run(results, fix, line)


def test_a_job_on_a_gpu_trains_and_resumes_with_the_lines_that_need_one(tmp_path):
    require_libraries()
    if not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("there is no GPU")
    results = run_trials(tmp_path, 1, "on_gpu", on_gpu=True)
    for fix, line in LINES:
        if is_among(NEEDS_A_GPU, line):
            assert_was_run(results, fix, line)


def test_each_fix_that_needs_a_gpu_has_a_trial_there():
    trials = (Path(__file__).parent / "trials/on_gpu.py").read_text()
    assert [fix for fix, line in LINES if is_among(NEEDS_A_GPU, line) and f'"{fix}"' not in trials] == []


@pytest.mark.parametrize("pattern", NEEDS_A_GPU | NEEDS_ANOTHER_MACHINE)
def test_no_excuse_outlives_its_lines(pattern):
    assert any(is_among([pattern], *pair) for pair in LINES)


def test_each_name_is_one_that_a_library_has(tmp_path):
    require_libraries()
    installed = [one for one in all_wordings() if not is_among(_OF_OTHER_LIBRARIES, one.fix)]
    names = {name for wording in installed for name in wording.names} - OTHER_NAMES
    (tmp_path / "names.json").write_text(json.dumps(sorted(names)))
    assert run_module("tests.applied.names", tmp_path, 1) == []


def test_a_name_under_torch_needs_no_import_that_the_fix_leaves_out():
    """In the trials' processes, other libraries have imported most of torch."""
    pytest.importorskip("torch")
    by_imports = defaultdict(set)
    for wording in all_wordings():
        imports = tuple(line for line in wording.lines if line.startswith("import "))
        used = [text for text in wording.lines + wording.names if not text.startswith("from ")]
        by_imports[imports].update(re.findall(r"\btorch(?:\.\w+)+", " ".join(used)))
    script = ["import torch"]
    for imports in sorted(by_imports):
        script += [*imports, *sorted(by_imports[imports])]
    done = subprocess.run([sys.executable, "-c", "\n".join(script)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    "line",
    [
        "model.to(memory_format=torch.channels_last)",
        "torch.backends.cudnn.benchmark = True",
        "persistent_workers=True",
        "SOME_VARIABLE=1",
        "round_robin_gradients to true",
        '"contiguous_gradients": false',
        "rocm-smi topo -m",
        "--recompute-activations",
        "from a.b import c",
    ],
)
def test_a_new_line_in_a_fix_is_seen(line):
    assert code_in(f"for room (it is cheap), try this: {line}, and run it again") == ((line,), ())

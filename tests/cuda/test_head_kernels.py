"""The head's CUDA kernels without a GPU: as nvcc builds them, and their source built for the host.

The host's build stands in for the library, and works on the simulated runtime's devices. So the
operators, the loader, the first-use check and the kernels' source all run, and only cuBLAS and the
hardware do not. None of this is a GPU result.
"""

import ctypes
import os
import struct
import subprocess
import warnings

import pytest
import torch

from tests.cuda.host_operators import HostOperators
from tests.head.test_kernels import calls
from tests.head.test_sixteen_bits import confident, errors, our_errors
from tests.head.test_values import operands, targets, tiled
from tests.isolated import ROOT, exit_at_once, run_isolated
from trainer_rank import TrainerRankWarning, native
from trainer_rank.head import reference
from trainer_rank.head.kernels import disagreement, kernels_for, status
from trainer_rank.native import cuda_kernels
from trainer_rank.native.recipe import KERNEL_SOURCE, BuildError, compile_kernels

pytestmark = pytest.mark.cuda_build


@pytest.fixture(scope="session")
def host_build(tmp_path_factory):
    library = tmp_path_factory.mktemp("kernels") / "host.so"
    includes = [f"-I{ROOT / folder}" for folder in ("csrc", "tests/cpp/host_cuda")]
    flags = ["-std=c++20", "-O1", "-shared", "-fPIC", "-fno-strict-aliasing", "-ffp-contract=off"]
    source = ["-x", "c++", ROOT / "csrc" / KERNEL_SOURCE]
    command = [os.environ.get("CXX", "c++"), *flags, *includes, *source, "-pthread", "-o", library]
    subprocess.run(command, check=True)
    return str(library)


class HostOperatorsButOurs(HostOperators):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "trainer_rank":
            return operator(*args, **kwargs or {})
        return super().__torch_dispatch__(operator, types, args, kwargs)


def with_the_host_build(path):
    native.extension()
    accumulate = torch.ops.trainer_rank.accumulate
    arguments = calls("cuda:1", torch.bfloat16)["accumulate"]
    with pytest.raises(RuntimeError, match="have not been loaded"):
        accumulate(**arguments)
    native.extension().open_cuda_kernels(path)
    assert disagreement(torch.ops.trainer_rank, torch.device("cuda:1"), torch.float16) is None

    # On the tensors' device and its current stream, with no wait, and the caller's device kept.
    runtime, library = ctypes.CDLL("libcuda.so.1"), ctypes.CDLL(path)
    stream = torch.cuda.Stream(1)
    torch.cuda.set_stream(stream)
    torch.cuda.set_device(0)
    waits = runtime.simulated_synchronizations()
    accumulate(**arguments)
    assert runtime.simulated_synchronizations() == waits
    assert ctypes.c_int.in_dll(library, "host_cuda_device").value == 1
    assert ctypes.c_void_p.in_dll(library, "host_cuda_stream").value == stream.cuda_stream
    assert torch.cuda.current_device() == 0
    with pytest.raises(RuntimeError, match="state must be Float on cuda:1; found Float on cpu"):
        accumulate(**arguments | {"state": torch.zeros(4, 3)})

    # The whole head, in bfloat16.
    everything = {"target_tokens": targets(4, 3, vocabulary=601), "top_k": 3, "entropy": True}
    everything |= {"logits": True, "temperature": 0.8, "scale": 1.7, "softcap": 9.0}
    sure, ids = confident(torch.bfloat16, 6, 4, 601)
    for tensors, frozen, fields in (
        (operands(torch.bfloat16, 4, 601), False, everything),
        (sure, True, {"target_tokens": ids, "softcap": 40.0}),
    ):
        head = tiled(3, 304, torch.bfloat16, torch.ops.trainer_rank)
        ours = errors(head, tensors, frozen, HostOperatorsButOurs, "cuda:1", **fields)
        expected = our_errors("plain", (3, 304), tensors, frozen, **fields)
        torch.testing.assert_close(ours, expected, rtol=0.05, atol=1e-6)
    exit_at_once()


def test_the_kernels_source_serves_the_head_through_the_real_operators(
    simulated_runtime, host_build
):
    run_isolated(with_the_host_build, host_build, env=simulated_runtime)


def test_nvcc_builds_machine_code_for_ampere_and_hopper():
    """An embedded ELF image is for CUDA if its machine is 190. Its flags have the architecture."""
    binary, found = cuda_kernels.library().read_bytes(), set()
    for image in binary.split(b"\x7fELF")[2:]:
        if len(image) > 48 and struct.unpack_from("<H", image, 14) == (190,):
            found |= set(image[44:46])
    assert {80, 90} <= found


def falls_back(reason):
    device = torch.device("cuda:0")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for dtype in (torch.bfloat16, torch.float32, torch.bfloat16):
            assert kernels_for(device, dtype) is reference
    [warning] = [found for found in caught if found.category is TrainerRankWarning]
    assert reason in str(warning.message), warning.message
    assert reason in status("cuda")


def test_kernels_that_cannot_be_launched_give_one_warning_and_the_plain_ones(simulated_runtime):
    cuda_kernels.library()  # the simulated runtime's driver cannot run what nvcc built
    run_isolated(falls_back, "was not launched", env=simulated_runtime)


def test_a_build_that_fails_is_explained_and_leaves_nothing(tmp_path, monkeypatch):
    nvcc = tmp_path / "bin/nvcc"
    nvcc.parent.mkdir()
    script = (
        f'echo "release {torch.version.cuda}"; echo "error: unsupported GNU version" >&2; exit 1'
    )
    nvcc.write_text(f"#!/bin/sh\n{script}\n")
    nvcc.chmod(0o755)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    with pytest.raises(BuildError, match=r"could not compile .* unsupported GNU version"):
        compile_kernels(tmp_path / "kernels.so")
    assert [path.name for path in tmp_path.iterdir()] == ["bin"]

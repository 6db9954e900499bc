import os
import subprocess
from pathlib import Path

import pytest

from trainer_rank.native.recipe import recipe


@pytest.fixture(scope="session")
def simulated_runtime(tmp_path_factory):
    """The environment in which a process takes `host_runtime.cpp` for CUDA's runtime and driver."""
    library = tmp_path_factory.mktemp("cuda") / "libcuda.so.1"
    source = Path(__file__).with_name("host_runtime.cpp")
    includes = [f"-I{folder}" for folder in recipe().include_dirs]
    flags = ["-std=c++17", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", *includes]
    subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", library], check=True)
    return {
        "LD_PRELOAD": str(library),
        "LD_LIBRARY_PATH": str(library.parent),
        "CUDA_VISIBLE_DEVICES": "0,1",
        "PYTORCH_ALLOC_CONF": "",
        "PYTORCH_CUDA_ALLOC_CONF": "",
    }

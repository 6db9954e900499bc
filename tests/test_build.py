"""The ways to get the extension: CMake, and a build at first use from an installed package."""

import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.isolated import ROOT, run_python
from trainer_rank.native.recipe import BuildError, find_cuda_headers, module_name, recipe

MEASURE = """
import torch, trainer_rank
with trainer_rank.PeakTracker("cpu") as tracker:
    torch.empty(25)
print(tracker.peak_bytes, trainer_rank.__file__)
"""


def cuda_home(path, version, headers=("cuda.h", "cuda_runtime.h", "crt/host_config.h")):
    (path / "include/crt").mkdir(parents=True)
    for header in headers:
        (path / "include" / header).write_text(f"#define CUDA_VERSION {version}\n")
    return path


def test_cuda_headers_are_found_or_what_is_missing_is_said(tmp_path):
    homes = [cuda_home(tmp_path / "wheel", 13000, ["cuda.h"]), cuda_home(tmp_path / "old", 12080)]
    with pytest.raises(
        BuildError, match=r"lacks cuda_runtime\.h, crt/host_config\.h; .*old/include is CUDA 12"
    ):
        find_cuda_headers("13.0", homes)
    homes.append(cuda_home(tmp_path / "new", 13010))
    assert find_cuda_headers("13.0", homes) == tmp_path / "new/include"


def test_a_missing_compiler_is_named(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(BuildError, match="'no-such-compiler' was not found"):
        recipe()


@pytest.mark.build
def test_two_processes_build_an_installed_package_once(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    source.mkdir()
    for name in ("setup.py", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    for name in ("csrc", "trainer_rank"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("*.so"))
    # As in pip's isolated build, where there is no torch.
    without_torch = "import runpy, sys; sys.modules['torch'] = None; runpy.run_path('setup.py')"
    run_python(["-c", without_torch, "build", "--build-lib", str(site)], cwd=source)

    env = {"XDG_CACHE_HOME": str(tmp_path / "cache")}
    left_by_a_killed_build = tmp_path / "cache/trainer_rank" / module_name() / "lock"
    left_by_a_killed_build.parent.mkdir(parents=True)
    left_by_a_killed_build.touch()
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda _: run_python(["-c", MEASURE], env, site), range(3)))
    assert {r.stdout.strip() for r in results} == {f"100 {site}/trainer_rank/__init__.py"}
    assert sum("building its extension" in result.stderr for result in results) == 1


@pytest.mark.build
def test_cmake_builds_the_same_extension(tmp_path):
    options = ["-DTRAINER_RANK_EXTENSION=ON", f"-DPython_EXECUTABLE={sys.executable}"]
    cmake = [sys.executable, "-m", "cmake"]
    subprocess.run([*cmake, "-S", ROOT, "-B", tmp_path, *options], check=True)
    subprocess.run([*cmake, "--build", tmp_path, "--target", "extension", "-j2"], check=True)
    code = f"""
import torch, {module_name()} as native
window = native.Window(native.cpu_ledger())
torch.ops.trainer_rank.accumulate(torch.empty(1, 22), torch.empty(1, 3), 1.0)
print(window.read().peak_bytes)
"""
    assert run_python(["-c", code], cwd=tmp_path).stdout.strip() == "100"

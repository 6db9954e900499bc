"""The ways to get the extension: CMake, and a build at first use. installs.py has real installs."""

import dataclasses
import itertools
import subprocess
import sys
import tomllib
import uuid
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement

from tests.isolated import ROOT, run_python
from trainer_rank.native import cache
from trainer_rank.native.recipe import BuildError, find_cuda_headers, find_nvcc, module_name, recipe


def test_no_requirement_holds_a_users_library_back():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    del extras["lint"]  # the contributors' tools, whose output must be the same for all
    lines = [*project["dependencies"], *itertools.chain(*extras.values())]
    requirements = list(map(Requirement, lines))
    assert {"torch", "transformers", "peft", "trl"} <= {
        requirement.name for requirement in requirements
    }
    assert [
        requirement for requirement in requirements if not requirement.specifier.contains("9999")
    ] == []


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
        find_cuda_headers("13.0", homes, [])
    homes.append(cuda_home(tmp_path / "new", 13010))
    assert find_cuda_headers("13.0", homes, []) == [tmp_path / "new/include"]


def test_only_nvccs_headers_may_come_from_another_version(tmp_path):
    wheel = cuda_home(tmp_path / "wheel", 13000, ["cuda.h", "cuda_runtime.h"])
    triton = cuda_home(tmp_path / "triton", 12080)
    assert find_cuda_headers("13.0", [wheel], [triton]) == [wheel / "include", triton / "include"]
    with pytest.raises(BuildError, match=r"wheel/include lacks crt/host_config\.h\. .*Triton"):
        find_cuda_headers("13.0", [wheel], [])
    with pytest.raises(BuildError, match="wheel/include is CUDA 13"):
        find_cuda_headers("12.8", [wheel], [triton])


def test_without_nvcc_its_wheel_is_named_where_there_is_one():
    with pytest.raises(BuildError, match=r'pip install "cuda-toolkit\[nvcc,cccl\]==13\.2\.\*"'):
        find_nvcc("13.2", [])
    with pytest.raises(BuildError, match="Install the CUDA 12 toolkit"):
        find_nvcc("12.8", [])


@pytest.mark.slow
@pytest.mark.cuda_build
def test_the_cuda_hook_builds_without_a_toolkit(tmp_path):
    from torch.utils.cpp_extension import include_paths

    build, built = recipe(toolkits=[]), tmp_path / "hook.o"
    (source,) = (path for path in build.sources if path.endswith("cuda_hook.cpp"))
    includes = [f"-I{folder}" for folder in (*build.include_dirs, *include_paths())]
    command = ["c++", "-std=c++20", *build.compile_flags, "-O0", "-MD", *includes, "-c", source]
    subprocess.run([*command, "-o", built], check=True)
    assert b"attachAllocatorTraceTracker" in built.read_bytes()
    # The compiler might have found a toolkit's headers by itself.
    headers = built.with_suffix(".d").read_text().split()
    for name in ("/cuda.h", "/cuda_runtime.h", "/crt/host_config.h"):
        (path,) = {header for header in headers if header.endswith(name)}
        assert Path(path).is_relative_to(Path(torch.__file__).parents[1])


@pytest.mark.parametrize("compiler", ["no-such-compiler", "env sh", ""])
def test_a_missing_compiler_is_named(monkeypatch, compiler):
    monkeypatch.setenv("CXX", compiler)
    with pytest.raises(BuildError, match=f"{compiler!r} was not found"):
        recipe()


@pytest.fixture
def tiny(tmp_path, monkeypatch):
    """The recipe of a module that compiles in a moment, and an empty cache."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    name = f"tiny_{uuid.uuid4().hex}"
    (tmp_path / "tiny.cpp").write_text(
        f"""
        #include <Python.h>
        static PyModuleDef module = {{PyModuleDef_HEAD_INIT, "{name}", "tiny"}};
        PyMODINIT_FUNC PyInit_{name}() {{ return PyModuleDef_Init(&module); }}
        """
    )
    return dataclasses.replace(recipe(), name=name, sources=[str(tmp_path / "tiny.cpp")])


def test_a_compiler_that_fails_is_quoted_and_the_same_process_can_try_again(tiny):
    broken = dataclasses.replace(tiny, compile_flags=["-fno-such-option"])
    with pytest.raises(BuildError, match=r"-fno-such-option.*C\+\+20.*build\.log$") as caught:
        cache.build(broken, "")
    assert "\n" not in str(caught.value)
    folder = cache.binary(tiny.name).parent
    assert "tiny.cpp" in (folder / "build.log").read_text()

    assert cache.build(tiny, "").__doc__ == "tiny"
    assert {path.name for path in folder.iterdir()} - {"build.lock"} == {f"{tiny.name}.so"}


def test_a_binary_that_does_not_load_is_built_again_and_then_found(tiny, capsys):
    path = cache.binary(tiny.name)
    path.parent.mkdir(parents=True)
    path.write_text("for another machine")
    assert cache.load(tiny.name, [path]) is None
    cache.build(tiny, "again")
    del sys.modules[tiny.name]
    assert cache.build(tiny, "a third time").__doc__ == "tiny"
    said = capsys.readouterr().err
    assert said == f"trainer_rank: building its extension again, in {path.parent}\n"


def test_a_cache_that_cannot_be_written_is_named(tiny, tmp_path):
    (tmp_path / "cache").touch()  # permissions would not stop root
    with pytest.raises(BuildError, match=r"cache/trainer_rank/.*Not a directory.*XDG_CACHE_HOME"):
        cache.build(tiny, "")


@pytest.mark.build
@pytest.mark.lengthy
def test_cmake_builds_the_same_extension(tmp_path):
    options = ["-DTRAINER_RANK_EXTENSION=ON", f"-DPython_EXECUTABLE={sys.executable}"]
    cmake = [sys.executable, "-m", "cmake"]
    subprocess.run([*cmake, "-S", ROOT, "-B", tmp_path, *options], check=True)
    subprocess.run([*cmake, "--build", tmp_path, "--target", "extension", "-j2"], check=True)
    code = f"""
import torch, {module_name()} as native
meter = native.Meter(native.cpu_ledger())
torch.ops.trainer_rank.accumulate(torch.empty(1, 22), torch.empty(1, 3), 1.0)
print(meter.read().peak_bytes)
"""
    assert run_python(["-c", code], cwd=tmp_path).stdout.strip() == "100"

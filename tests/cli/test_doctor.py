import os
import re
import shutil
import subprocess
import sys
from importlib.metadata import version

import pytest
import torch

from tests.isolated import ROOT
from trainer_rank import native
from trainer_rank.cli import doctor


def test_a_working_installation_is_described_and_passes(command):
    status, out, _ = command("doctor")
    assert status == 0, out
    assert re.search(rf"^torch +{re.escape(torch.__version__)}$", out, re.MULTILINE)
    assert re.search(rf"^TRL +{re.escape(version('trl'))}; all .* available$", out, re.MULTILINE)
    assert f"loaded from {native.extension().__file__}" in out
    assert len(re.findall(r"^Self-test, cpu +ok", out, re.MULTILINE)) == 3
    assert int(re.search(r"(\d+) micro-batches", out)[1]) > 1
    if not torch.cuda.is_available():
        assert re.search(r"^CUDA allocator hook +.*not .*: .*no (CUDA|GPU)", out, re.MULTILINE)
        assert not torch.cuda.is_initialized()


def test_a_feature_that_this_torch_cannot_serve_is_named_and_is_no_failure(command, monkeypatch):
    monkeypatch.delattr(torch.distributed.Reducer, "_reset_state")
    status, out, _ = command("doctor")
    [refused] = re.findall(r"^Refused +(.*)", out, re.MULTILINE)
    assert status == 0 and re.match(r"DistributedDataParallel needs \S+_reset_state", refused)


def test_a_wrong_number_fails_the_self_test(command, monkeypatch):
    right = doctor.project_head
    monkeypatch.setattr(
        doctor, "project_head", lambda *args, **kwargs: right(*args, **kwargs, scale=1.01)
    )
    status, out, _ = command("doctor")
    assert status == 1 and "FAILED: the head's logprobs is off by" in out


def test_an_error_without_a_message_is_named(command, monkeypatch):
    def fail(*_):
        raise MemoryError

    monkeypatch.setattr(doctor, "_test_loop", fail)
    assert "FAILED: MemoryError" in command("doctor").out


def test_without_a_binary_or_a_compiler_it_says_why(tmp_path):
    for name in ("trainer_rank", "csrc"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("*.so"))
    env = {**os.environ, "CXX": "no-such-compiler", "XDG_CACHE_HOME": str(tmp_path / "cache")}
    doctor = [sys.executable, "-m", "trainer_rank", "doctor"]
    result = subprocess.run(doctor, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert re.search(r"Extension +FAILED: .*'no-such-compiler' was not found", result.stdout)


@pytest.mark.parametrize("arguments", [[], ["docter"], ["doctor", "--json"]])
def test_a_bad_command_is_one_line(refusal, arguments):
    assert "--help" in refusal(*arguments)

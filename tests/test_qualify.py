"""`scripts/qualify-gpu` itself, with steps that need no GPU."""

import os
import re
import runpy
import subprocess
import sys
from types import SimpleNamespace

import pytest

from tests.isolated import ROOT

SCRIPT = ROOT / "scripts/qualify-gpu"
script = SimpleNamespace(**runpy.run_path(SCRIPT))


SAMPLE_TESTS = """
import time

def test_fails():
    assert 6 * 7 == 41

def test_has_a_figure(record_property):
    record_property("speed", 7 * 9)

def test_hangs():
    time.sleep(600)
"""


def test_a_step_that_fails_or_hangs_is_reported_and_the_rest_still_run(tmp_path, capsys):
    plan = [
        script.Step("Hangs", "-c 'import time; print(6 * 7); time.sleep(600)'", 2),
        script.Step("Fails", "-c 'exit(3)'", 30),
        script.Step("Works", "-c 'print(7 * 8)'", 30),
    ]
    assert not script.qualify(plan, 62, "# Heading", {"Other": "no card"}, tmp_path / "report.md")
    for text in ((tmp_path / "report.md").read_text(), capsys.readouterr().out):
        for part in ("Hangs | FAILED (out of time)", "Fails | FAILED (exit 3)", "Works | passed"):
            assert part in text
        assert "\n42\n" in text and "\n56\n" in text
        assert "Other | left out: no card" in text
    assert script.qualify(plan[2:], 30, "# Heading", {}, tmp_path / "report.md")


@pytest.mark.slow
def test_a_late_step_has_printed_its_failures_and_figures(tmp_path):
    (tmp_path / "test_sample.py").write_text(SAMPLE_TESTS)
    step = script.Step("Late", f"{script.PYTEST} {tmp_path} -n 1", 0)
    for seconds in (3, 12, 48):  # a busy machine takes longer to come to the test that hangs
        if "test_hangs" in (result := script.run(step, seconds)).output:
            break
    summary = script.summary([step], [result], {})
    assert "out of time" in result.verdict and "speed: 63" in result.output
    assert re.search(r"- FAILED \S*test_fails: assert \(6 \* 7\) == 41", summary)
    assert re.search(r"- UNFINISHED \S*test_hangs", summary)


def test_long_output_is_cut_only_on_the_screen(tmp_path, capsys):
    plan = [script.Step("Long", "-c 'for i in range(500): print(i)'", 30)]
    script.qualify(plan, 30, "# Heading", {}, tmp_path / "report.md")
    printed = capsys.readouterr().out
    assert "420 more lines" in printed and "\n499\n" in printed and "\n250\n" not in printed
    assert "\n250\n" in (tmp_path / "report.md").read_text()


def test_the_processes_of_a_step_share_the_cores():
    step = script.Step("Threads", "-c 'import os; print(os.environ[\"OMP_NUM_THREADS\"])'", 30)
    assert int(script.run(step, 30).output) == script.CORES
    assert int(script.run(step._replace(processes=script.CORES), 30).output) == 1


def test_whatever_does_not_run_is_named():
    plan, left_out = script.choose(["head"], gpus=1)
    assert plan == [script.STEPS["head"]]
    assert {plan[0].title, *left_out} == {step.title for step in script.STEPS.values()}
    assert script.choose([], gpus=1)[1]["Two ranks on NCCL"] == "it needs 2 GPUs"
    assert set(script.choose([], gpus=2)[1]) >= {"The trainers", "Other libraries' kernels"}
    assert script.choose(list(script.STEPS), gpus=2)[0] == list(script.STEPS.values())


def test_every_test_that_needs_a_gpu_is_where_the_steps_look():
    needs_one = re.compile(r"mark\.(gpu|two_gpus)\b|@on_(each_device|cuda)")
    files = [path for path in (ROOT / "tests").rglob("*.py") if path.name != "test_qualify.py"]
    assert {path.parent.name for path in files if needs_one.search(path.read_text())} == {"gpu"}


def test_on_one_card_the_steps_have_time_inside_ten_minutes():
    assert script.total_seconds(gpus=1) + script.GRACE_SECONDS < 590


def test_without_a_gpu_it_says_so_and_writes_no_report(tmp_path):
    result = subprocess.run(
        [sys.executable, SCRIPT, "--report", tmp_path / "report.md"],
        env={**os.environ, "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 1 and "sees no GPU" in result.stderr
    assert not any(tmp_path.iterdir())

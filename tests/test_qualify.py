"""`scripts/qualify-gpu` itself, with steps that need no GPU."""

import os
import runpy
import subprocess
import sys
from types import SimpleNamespace

from tests.isolated import ROOT

SCRIPT = ROOT / "scripts/qualify-gpu"
script = SimpleNamespace(**runpy.run_path(SCRIPT))


def test_a_step_that_fails_or_hangs_is_reported_and_the_rest_still_run(tmp_path):
    plan = [
        script.Step("Hangs", "-c 'import time; print(6 * 7); time.sleep(600)'", 2),
        script.Step("Fails", "-c 'exit(3)'", 30),
        script.Step("Works", "-c 'print(7 * 8)'", 30),
    ]
    assert not script.qualify(plan, 62, "# Heading", tmp_path / "report.md")
    report = (tmp_path / "report.md").read_text()
    for part in ("Hangs | FAILED (out of time)", "Fails | FAILED (exit 3)", "Works | passed"):
        assert part in report
    assert "\n42\n" in report and "\n56\n" in report
    assert script.qualify(plan[2:], 30, "# Heading", tmp_path / "report.md")


def test_the_steps_have_time_inside_eight_minutes():
    assert sum(step.seconds for step in script.steps(2)) <= script.TOTAL_SECONDS < 480


def test_without_a_gpu_it_says_so_and_writes_no_report(tmp_path):
    result = subprocess.run(
        [sys.executable, SCRIPT, "--report", tmp_path / "report.md"],
        env={**os.environ, "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 1 and "sees no GPU" in result.stderr
    assert not any(tmp_path.iterdir())

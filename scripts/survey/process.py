"""Runs a trial in a process of its own, with limits on its time and its memory."""

import multiprocessing
import resource
import signal
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

from scripts.survey.finding import Finding, Verdict


def in_own_process(trial: Iterator[Finding], seconds: int, memory_bytes: int) -> Finding:
    """The trial's last finding. The process is forked, so it need not import torch again."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_run, args=(trial, sender, seconds, memory_bytes))
    process.start()
    sender.close()
    finding = Finding(Verdict.CRASH, "the process did not start")
    with receiver, suppress(EOFError):
        while True:
            finding = receiver.recv()
    process.join()
    if process.exitcode == 0:
        return finding
    out_of_time = process.exitcode == -signal.SIGALRM
    cause = f"over {seconds} seconds" if out_of_time else f"exit code {process.exitcode}"
    verdict = Verdict.NOT_TRIED if finding.verdict is Verdict.NOT_TRIED else Verdict.CRASH
    return Finding(verdict, f"{finding.reason} ({cause})")


def _run(trial: Iterator[Finding], sender: Connection, seconds: int, memory_bytes: int) -> None:
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(seconds)
    mapped_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped_bytes + memory_bytes,) * 2)
    for finding in trial:
        sender.send(finding)

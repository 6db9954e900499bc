"""Real processes on loopback, which run one case after another: starting them is the slow part."""

import gc
import multiprocessing
import os
import time
import traceback
import warnings
from datetime import timedelta
from multiprocessing.connection import wait

import pytest
import torch
import torch.distributed as dist

from trainer_rank import TrainerRankWarning

START_SECONDS, CASE_SECONDS = 180, 90


class World:
    def __init__(self, size, backend="gloo"):
        self.size, self._backend = size, backend
        self._processes, self._pipes = [], []

    def run(self, case, *args, **kwargs):
        """Calls `case` on every rank. A failure or a hang fails the test, and ends the ranks."""
        if not self._processes:
            self._start()
        for pipe in self._pipes:
            pipe.send((case, args, kwargs))
        return self._collect(CASE_SECONDS)

    def stop(self):
        for process in self._processes:
            process.kill()
            process.join()
        self._processes, self._pipes = [], []

    def _start(self):
        # Some imports start the GPU's driver, which does not survive a fork.
        context = multiprocessing.get_context(
            "spawn" if torch.cuda.device_count() else "forkserver"
        )
        context.set_forkserver_preload(["tests.distributed.engines"])
        self._store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            arguments = theirs, rank, self.size, self._store.port, self._backend
            self._processes.append(context.Process(target=_serve, args=arguments, daemon=True))
            self._processes[-1].start()
            self._pipes.append(ours)
            theirs.close()
        self._collect(START_SECONDS)

    def _collect(self, seconds):
        results, failures, deadline = {}, [], time.monotonic() + seconds
        while waiting := [pipe for pipe in self._pipes if pipe not in results]:
            ready = wait(waiting, deadline - time.monotonic())
            if not ready:
                failures.append(f"No answer from ranks {list(map(self._pipes.index, waiting))}")
                break
            for pipe in ready:
                try:
                    failure, results[pipe] = pipe.recv()
                except EOFError:
                    failure, results[pipe] = "The process died.", None
                if failure:
                    failures.append(f"Rank {self._pipes.index(pipe)}: {failure}")
                    deadline = min(deadline, time.monotonic() + 2)
        if failures:
            self.stop()
            pytest.fail("\n".join(failures), pytrace=False)
        return [results[pipe] for pipe in self._pipes]


def _serve(pipe, rank, size, port, backend):
    numbers = dict(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    os.environ.update({name: str(value) for name, value in numbers.items()}, MASTER_PORT=str(port))
    os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    if backend == "nccl":
        torch.cuda.set_device(rank)
    timeout = timedelta(seconds=2 * CASE_SECONDS)  # so that a hang cannot pass for an error
    store = dist.TCPStore("127.0.0.1", port, timeout=timeout)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
    pipe.send((None, None))
    while True:
        case, args, kwargs = pipe.recv()
        gc.collect()  # an earlier case's tensors must not be freed inside this one's limit
        gc.freeze()  # as in conftest.py
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("error", TrainerRankWarning)
                pipe.send((None, case(*args, **kwargs)))
        except BaseException:
            pipe.send((traceback.format_exc(), None))

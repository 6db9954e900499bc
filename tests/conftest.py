import gc
from importlib.util import find_spec

import pytest
import torch

from trainer_rank import native
from trainer_rank.utils.cleanup import release_failed_backward

native.extension()  # built here if need be, and not inside whichever test is first


def pytest_addoption(parser):
    parser.addoption(
        "--quick",
        action="store_true",
        help="run one case of each test, and none that is slow, downloads or compiles",
    )
    parser.addoption(
        "--lengthy",
        action="store_true",
        help="also run the tests that take a minute each, and guard what seldom changes",
    )
    parser.addoption(
        "--one-case",
        action="store_true",
        help="run every case of the tests that need CUDA, and the first case of each other test",
    )
    parser.addoption(
        "--cuda-and",
        nargs="+",
        metavar="PATH",
        help="run all tests that need CUDA, and those under these paths that are not slow",
    )


def pytest_collection_modifyitems(config, items):
    gpus, quick = torch.cuda.device_count(), config.getoption("--quick")
    wanted = {
        "cuda_build": torch.version.cuda and not quick,
        "cupy": find_spec("cupy") and not quick,
        "kernels": all(map(find_spec, ("triton", "fla", "liger_kernel"))) and not quick,
        "gpu": gpus and not quick,
        "two_gpus": gpus > 1 and not quick,
        "torch_2_16": torch.__version__ >= "2.16",
        "build": not quick,
        "pretrained": not quick,
        "slow": not quick,
        "lengthy": config.getoption("--lengthy"),
    }
    kept = [item for item in items if all(wanted.get(m.name, True) for m in item.iter_markers())]
    if quick:  # tests on several processes take a second or more each, so a file gives only one
        kept = first_of_each(kept, lambda i: i.module if "worlds" in i.fixturenames else i.function)
    if paths := config.getoption("--cuda-and"):
        kept = [item for item in kept if needs_cuda(item) or is_quick_and_under(item, paths)]
    if config.getoption("--one-case"):
        kept = first_of_each(kept, lambda i: i if needs_cuda(i) else i.function)
    if paths:  # the longest go first, so that neither core is left with one of them at the end
        kept.sort(key=needs_cuda, reverse=True)
    config.hook.pytest_deselected(items=list(set(items) - set(kept)))
    items[:] = kept


def pytest_unconfigure():
    gc.unfreeze()  # or Triton reports each of its frozen objects as leaked


def first_of_each(items, group):
    firsts = {}
    for item in items:
        firsts.setdefault(group(item), item)
    return list(firsts.values())


def is_quick_and_under(item, paths):
    return item.nodeid.startswith(tuple(paths)) and not item.get_closest_marker("slow")


def needs_cuda(item):
    names = "cuda_build", "cupy", "kernels", "gpu", "two_gpus"
    return any(marker.name in names for marker in item.iter_markers())


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped:
        report.outcome = "failed"
        report.longrepr = f"Tests are selected by marker, and never skip: {report.longrepr}"
    return report


@pytest.fixture(autouse=True)
def _nothing_left_by_earlier_tests():
    """Their tensors, if freed in the middle of a call, would add to its budget and lower its peak.

    Those are garbage, and the graph of a backward that raised. What survives is then frozen, since
    looking through the libraries' objects in each collection takes longer than most tests.
    """
    release_failed_backward()
    gc.collect()
    gc.freeze()

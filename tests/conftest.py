from importlib.util import find_spec

import pytest
import torch

from trainer_rank import native

native.extension()  # built here if need be, and not inside whichever test is first


def pytest_collection_modifyitems(config, items):
    gpus = torch.cuda.device_count()
    available = {
        "cuda_build": torch.version.cuda,
        "cupy": find_spec("cupy"),
        "gpu": gpus,
        "two_gpus": gpus > 1,
    }
    for marker, present in available.items():
        if not present:
            dropped = [item for item in items if item.get_closest_marker(marker)]
            config.hook.pytest_deselected(items=dropped)
            items[:] = [item for item in items if item not in dropped]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped:
        report.outcome = "failed"
        report.longrepr = f"Tests are selected by marker, and never skip: {report.longrepr}"
    return report

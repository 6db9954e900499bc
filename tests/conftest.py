from importlib.util import find_spec

import pytest
import torch

from trainer_rank import native

native.extension()  # built here if need be, and not inside whichever test is first


def pytest_collection_modifyitems(config, items):
    for marker, needed in (("cuda_build", torch.version.cuda), ("cupy", find_spec("cupy"))):
        if needed is None:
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

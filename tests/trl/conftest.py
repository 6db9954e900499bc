import gc

import pytest


@pytest.fixture(autouse=True, scope="module")
def _quick_collections():
    """Every `train()` collects garbage, which would take longer than training a tiny model."""
    gc.collect()
    gc.freeze()
    yield
    gc.unfreeze()

import pytest

from tests.distributed.world import World


@pytest.fixture(scope="session")
def worlds():
    known = {size: World(size) for size in (2, 3, 4)}
    yield known
    for world in known.values():
        world.stop()


@pytest.fixture
def two(worlds):
    return worlds[2]


@pytest.fixture
def three(worlds):
    return worlds[3]

from tests.cuda.conftest import simulated_h100

__all__ = ["simulated_h100"]

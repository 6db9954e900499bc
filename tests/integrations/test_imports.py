"""The integrations import without the libraries that they serve, and say what to install."""

import importlib
import pkgutil

import pytest
import torch

from tests.isolated import run_python

# These derive their classes from the library's, and are imported when those are asked for.
NEED_THE_LIBRARY = ("_cupy_allocator", "trl.distillation", "trl.offline", "trl.online")


def without_the_libraries():
    from trainer_rank import integrations

    for module in pkgutil.walk_packages(integrations.__path__, f"{integrations.__name__}."):
        if not module.name.endswith(NEED_THE_LIBRARY):
            importlib.import_module(module.name)
    for name in ("SFTTrainer", "ModelConfig"):
        with pytest.raises(ModuleNotFoundError, match='pip install "trl>='):
            getattr(integrations.trl, name)
    with pytest.raises(ModuleNotFoundError, match=r"trainer-rank\[cupy\]"):
        integrations.cupy.use_torch_allocator()
    assert not torch.cuda.is_initialized()


def test_only_their_use_needs_the_libraries_and_it_says_what_to_install():
    absent = dict.fromkeys(["transformers", "accelerate", "peft", "trl", "cupy"])
    code = f"import sys; sys.modules.update({absent})\n"
    code += f"from {__name__} import without_the_libraries; without_the_libraries()"
    run_python(["-c", code])

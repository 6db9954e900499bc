"""Builds the extension ahead of time when the user's torch is importable.

The binary is tied to one torch build, so torch is not a build requirement: an isolated build would
fetch a different one. An isolated build ships the sources alone, and they are built at first use.
"""

import importlib.util
import os
import runpy
import sys
from pathlib import Path

from setuptools import find_packages, setup

native = {}
if importlib.util.find_spec("torch") is not None:
    import torch
    from torch.utils.cpp_extension import BuildExtension, CppExtension

    recipe = runpy.run_path("trainer_rank/native/recipe.py")
    build = recipe["recipe"]()
    extension = CppExtension(
        f"trainer_rank.native.{build.name}",
        [os.path.relpath(source) for source in build.sources],
        include_dirs=build.include_dirs,
        extra_compile_args=build.compile_flags,
        extra_link_args=build.link_flags,
    )

    class BuildWithKernels(BuildExtension):
        """Puts the CUDA kernels beside the extension. The head works without them."""

        def run(self) -> None:
            super().run()
            target = Path(self.get_ext_fullpath(extension.name)).with_name(recipe["kernels_name"]())
            if torch.version.cuda is not None and not target.exists():
                try:
                    recipe["compile_kernels"](target)
                except recipe["BuildError"] as error:
                    print(f"trainer_rank: {error}", file=sys.stderr)

    native = {"ext_modules": [extension], "cmdclass": {"build_ext": BuildWithKernels}}

SOURCES = "trainer_rank.native.csrc"
setup(
    packages=[*find_packages(include=["trainer_rank*"]), SOURCES],
    package_dir={SOURCES: "csrc"},
    package_data={
        SOURCES: ["**/*.h", "**/*.cpp", "**/*.cuh", "**/*.cu"],
        "trainer_rank": ["py.typed"],
    },
    include_package_data=False,
    **native,
)

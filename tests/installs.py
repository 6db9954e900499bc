"""Plain `pip install` from the wheel, the sdist and a git URL. `scripts/check-installs` runs this.

Each goes into a new virtual environment that is never activated. In place of downloads, that has
links to the packages of this one that the wheel requires, and to no others: so an import that is
not declared fails. The three share one cache, in which the extension is compiled once.
"""

import csv
import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
import time
import venv
import zipfile
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.isolated import ROOT

EXTRA = "transformers"  # all that the README's snippet is said to need
BUILDING = "trainer_rank: building its extension"
MEASURE = """
import torch, trainer_rank
with trainer_rank.PeakTracker("cpu") as tracker:
    torch.empty(25)
print(tracker.peak_bytes)
"""
AFTER_THE_SNIPPET = """
import trainer_rank
assert all(p.grad.isfinite().all() and p.grad.any() for p in model.parameters())
print(trainer_rank.__file__)
"""


def run(*command, status=0, **options):
    result = subprocess.run(command, capture_output=True, text=True, timeout=500, **options)
    assert result.returncode == status, f"{command}\n{result.stdout}\n{result.stderr}"
    return result


def together(*functions):
    with ThreadPoolExecutor(len(functions)) as pool:
        return [future.result() for future in [pool.submit(function) for function in functions]]


def required(distribution, extras, found):
    """Adds to `found` what installing `distribution[extras]` brings, as this environment has it."""
    for requirement in map(Requirement, distribution.requires or ()):
        marker, key = requirement.marker, (requirement.name, frozenset(requirement.extras))
        if key not in found and (not marker or any(marker.evaluate({"extra": e}) for e in extras)):
            found[key] = metadata.distribution(requirement.name)
            required(found[key], {"", *requirement.extras}, found)
    return found


class Environment:
    def __init__(self, folder, cache):
        venv.create(folder, symlinks=True)
        self.folder = folder
        self.python, self.command = folder / "bin/python", folder / "bin/trainer-rank"
        self.site = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
        self.package = self.site / "trainer_rank"
        path = [part for part in os.get_exec_path() if Path(part) != Path(sys.prefix, "bin")]
        self.variables = {k: v for k, v in os.environ.items() if not k.startswith("PYTHON")} | {
            "PATH": os.pathsep.join(path),
            "XDG_CACHE_HOME": str(cache),
            "HF_HOME": os.environ.get("HF_HOME") or str(hub_home()),
            "OMP_NUM_THREADS": "1",
        }

    def link(self, wheel, *extras):
        (info,) = (p for p in zipfile.Path(wheel).iterdir() if p.name.endswith(".dist-info"))
        for distribution in required(metadata.PathDistribution(info), {"", *extras}, {}).values():
            files = [row[0] for row in csv.reader(distribution.read_text("RECORD").splitlines())]
            tops = {file.partition("/")[0] for file in files} - {"..", "__pycache__"}
            # A program that comes in a wheel, as ninja does, lies beside the interpreter.
            program = f"../bin/{distribution.name}"
            programs = [file for file in files if file.endswith(program)]
            for name in (*tops, *programs):
                if not (self.site / name).exists():
                    (self.site / name).symlink_to(distribution.locate_file(name).resolve())

    def pip(self, *arguments):
        return self.run(sys.executable, "-m", "pip", "--python", self.python, *arguments)

    def run(self, *command, status=0, **variables):
        return run(*command, status=status, cwd=self.folder, env=self.variables | variables)

    def files(self):
        return {path: path.stat().st_mtime_ns for path in self.package.rglob("*")}


def hub_home():
    """Where models are now. It would move with the cache."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "huggingface")


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tmp_path_factory.mktemp("installs")


@pytest.fixture(scope="module")
def sources(base):
    """The working tree as a repository, its sdist, and the wheel that pip makes of that sdist."""
    repository, dist = base / "repository", base / "dist"
    listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in filter(lambda name: (ROOT / name).is_file(), listed.stdout.split("\0")):
        (repository / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, repository / name)
    git = ["git", "-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false"]
    for step in (["init"], ["add", "--all"], ["commit", "--no-verify", "--message=Tree"]):
        run(*git, *step, cwd=repository)
    # As in an isolated build, which has no torch.
    make_sdist = "import sys, setuptools.build_meta as b; sys.modules['torch'] = None; "
    run(sys.executable, "-c", f"{make_sdist}b.build_sdist({str(dist)!r})", cwd=repository)
    (sdist,) = dist.glob("*.tar.gz")
    Environment(base / "builder", base / "cache").pip("wheel", "--no-deps", "-w", dist, sdist)
    (wheel,) = dist.glob("*.whl")
    return {"wheel": wheel, "sdist": sdist, "git": f"git+{repository.as_uri()}"}


@pytest.fixture(scope="module")
def installed(base, sources):
    """Without the extra, as yet."""

    def install(kind):
        environment = Environment(base / f"from {kind}", base / "cache")
        environment.link(sources["wheel"])
        said = environment.pip("install", sources[kind]).stdout
        assert re.search(r"Successfully installed trainer.rank-\S+\n", said), said
        return environment

    return dict(zip(sources, together(*(lambda k=k: install(k) for k in sources)), strict=True))


def test_each_install_has_the_sources_the_types_and_the_licence(installed):
    def names(folder):
        files = (path for path in folder.rglob("*") if path.is_file())
        return {path.relative_to(folder) for path in files if path.suffix not in (".pyc", ".so")}

    native = {"native/csrc" / name for name in names(ROOT / "csrc")}
    for environment in installed.values():
        assert names(environment.package) == names(ROOT / "trainer_rank") | native
        assert (environment.package / "py.typed").is_file()
        (licence,) = environment.site.glob("trainer_rank-*.dist-info/licenses/LICENSE")
        assert "Apache License" in licence.read_text()


@pytest.mark.lengthy
def test_the_first_use_survives_no_compiler_a_kill_and_two_ranks(installed, base):
    environment = installed["wheel"]
    (environment.package / "native/_C_0123456789ab.so").write_text("for another torch")
    before = environment.files()
    for path in (environment.package, *before):  # root ignores this, so the files are compared too
        path.chmod(path.stat().st_mode & ~0o222)
    measure = environment.python, "-c", MEASURE

    said = environment.run(*measure, status=1, CXX="no-such-compiler").stderr.splitlines()[-1]
    assert "TrainerRankRuntimeSupportError" in said and "'no-such-compiler' was not found" in said

    options = dict(cwd=base, env=environment.variables, stderr=subprocess.DEVNULL)
    with subprocess.Popen(measure, **options, start_new_session=True) as killed:
        while not any((base / "cache").rglob("build.ninja")):
            assert killed.poll() is None
            time.sleep(0.1)
        time.sleep(1)
        os.killpg(killed.pid, signal.SIGKILL)

    ranks = together(*[lambda: environment.run(*measure)] * 2)
    assert [rank.stdout for rank in ranks] == ["100\n"] * 2
    (said,) = "".join(rank.stderr for rank in ranks).splitlines()
    assert said.startswith(BUILDING) and "is for another torch" in said
    assert not any((base / "cache").rglob("attempt-*"))
    assert environment.files() == before


def test_the_command_works_with_the_required_packages_alone(installed):
    environment = installed["git"]
    log, page = ROOT / "tests/samples/log-v1.jsonl", environment.folder / "page.html"
    doctor, _ = together(
        lambda: environment.run(environment.command, "doctor"),
        lambda: environment.run(environment.command, "report", log, "--output", page),
    )
    assert re.search(r"transformers +not installed", doctor.stdout)
    assert doctor.stdout.count(" ok: ") >= 2 and "Memory report" in page.read_text()


def test_each_install_runs_the_readmes_snippet(installed, sources):
    snippet = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]

    def check(environment):
        environment.link(sources["wheel"], EXTRA)
        result = environment.run(environment.python, "-c", snippet + AFTER_THE_SNIPPET)
        assert result.stdout.splitlines()[-1] == str(environment.package / "__init__.py")
        assert BUILDING not in result.stderr and "TrainerRankWarning" not in result.stderr

    together(*(lambda install=install: check(install) for install in installed.values()))

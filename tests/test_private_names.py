"""Other libraries' private names are used in few modules, and still exist in those libraries."""

import ast
import functools
import importlib.metadata
import importlib.util
import re
from pathlib import Path

import pytest
import torch

import trainer_rank
from trainer_rank.utils import interrupts

PACKAGE = Path(trainer_rank.__file__).parent
FSDP2_STATE, GUARD = "sharding/fsdp2_state.py", "utils/private_names.py"

# Each module that may use private names, and the sources in which they must be found.
ALLOWED = {
    "utils/torch_internals.py": [
        "torch/*.py",
        "torch/_C/*.pyi",
        "torch/_dynamo/eval_frame.py",
        "torch/amp/*.py",
        "torch/autograd/*.py",
        "torch/distributed/*.py",
        "torch/distributed/pipelining/stage.py",
        "torch/nn/modules/module.py",
        "torch/nn/parallel/*.py",
        "torch/utils/*.py",
        "accelerate/accelerator.py",
    ],
    "utils/dynamo.py": [
        "torch/_dynamo/*.py",
        "torch/nn/modules/module.py",
        "torch/utils/checkpoint.py",
    ],
    "model/hf_internals.py": [
        "transformers/*.py",
        "peft/*.py",
        "peft/tuners/*.py",
        "peft/utils/*.py",
        "accelerate/*.py",
    ],
    "model/generation.py": ["transformers/generation/utils.py"],
    FSDP2_STATE: [
        "torch/distributed/fsdp/_fully_shard/*.py",
        "torch/distributed/device_mesh.py",
        "torch/nn/modules/module.py",
    ],
    "attention/kernels.py": ["torch/_ops.py", "torch/nn/attention/*.py"],
    "integrations/trl/divergence.py": ["trl/trainer/distillation_trainer.py"],
    "integrations/trl/sampling.py": ["trl/trainer/grpo_trainer.py", "transformers/trainer.py"],
    # This has only operators, which are looked up in `torch.ops`.
    "attention/tiled.py": [],
}
# These are read with a default, or only compared with a class's name.
OPTIONAL = {"_orig_mod", "_original_forward", "_PipelineStageBase", "_timeout"}
OPTIONAL |= {"_torchdynamo_disable"}
DOCUMENTED_BY_PYTHON = {"_asdict", "_field_defaults", "_fields", "_getframe", "_make", "_replace"}


def is_private(name):
    return re.fullmatch(r"_[A-Za-z]\w*", name) is not None and name not in DOCUMENTED_BY_PYTHON


@functools.cache
def sources():
    paths = sorted(PACKAGE.rglob("*.py"))
    return {path.relative_to(PACKAGE).as_posix(): path.read_text() for path in paths}


@functools.cache
def defined_in(source):
    """The names of a module's functions, classes and variables, and those set on `self`."""
    names = set()
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
                names.add(name)
            case ast.Name(id=name, ctx=ast.Store()):
                names.add(name)
            case ast.Attribute(value=ast.Name(id="self"), attr=name, ctx=ast.Store()):
                names.add(name)
    return names


def names_used(source):
    """Yields what a module imports, takes from other objects or puts in a string, by line."""
    fragments = set()  # strings that are only a part of some text
    for node in ast.walk(ast.parse(source)):  # parents come first
        names = []
        match node:
            case ast.JoinedStr(values=parts) | ast.Call(ast.Attribute(attr="endswith"), parts):
                fragments.update(inner for part in parts for inner in ast.walk(part))
            case ast.Attribute(value=ast.Name(id="self" | "cls")):
                pass
            case ast.Attribute(attr=name):
                names = [name]
            case ast.Constant(value=str(text)) if node not in fragments and not text.isupper():
                names = text.split(".") if re.fullmatch(r"[\w.]+", text) else []
            case ast.Import(names=aliases) | ast.ImportFrom(names=aliases):
                path = ".".join([getattr(node, "module", None) or "", *(a.name for a in aliases)])
                names = [] if "trainer_rank" in path else path.split(".")
        yield from ((name, node.lineno) for name in names if name)


def offences(source, relatives=()):
    """The private names that a module uses, but for those that it or its relatives define."""
    ours = set().union(*map(defined_in, [source, *relatives]))
    return [
        (name, line) for name, line in names_used(source) if is_private(name) and name not in ours
    ]


def names_relied_on(path, torch_version):
    """The names in an allowed module that the libraries must have, given this version of torch."""
    source = sources()[path]
    lines, names, for_other_versions = source.splitlines(), set(), set()
    for name, line in names_used(source):
        # FSDP2's classes are private, and so are those of their attributes that have no underscore.
        if is_private(name) or (
            path == FSDP2_STATE and is_attribute_of_fsdp2(name, lines[line - 1])
        ):
            names.add(name)
        mark = re.search(r"# (since|before) torch (\d+)\.(\d+)$", lines[line - 1])
        if mark and (mark[1] == "since") != (torch_version >= (int(mark[2]), int(mark[3]))):
            for_other_versions.add(name)
    return names - for_other_versions


def is_attribute_of_fsdp2(name, line):
    is_attribute = re.search(rf'\.{name}\b|\), "{name}"', line) and "import " not in line
    known = (dict, list, set, torch, torch.cuda, torch.Tensor, torch.nn.Module, interrupts)
    return is_attribute and not any(hasattr(owner, name) for owner in known)


def words_in(patterns):
    """Every identifier in these files of the installed libraries, and in the files' paths."""
    words = set()
    for pattern in patterns:
        root = Path(importlib.util.find_spec(pattern.partition("/")[0]).origin).parents[1]
        for path in root.glob(pattern):
            words.update(re.findall(r"\w+", f"{path.relative_to(root)} {path.read_text()}"))
    return words


def is_native(name):
    """Operators and bindings need not appear in any Python file."""
    owners = (torch.ops.aten, torch.ops.mkldnn, torch._C._dynamo.eval_frame)
    return any(hasattr(owner, name) for owner in owners)


def test_private_names_of_other_libraries_are_only_in_the_allowed_modules():
    found = []
    for path, source in sources().items():
        folders = Path(path).parents[:-1] or [Path()]  # its own, and any above it in its package
        relatives = [text for other, text in sources().items() if Path(other).parent in folders]
        if path not in (*ALLOWED, GUARD):
            found += [f"{path}:{line} uses {name}" for name, line in offences(source, relatives)]
    assert not found, f"Reach these through one of {list(ALLOWED)}: {found}"


@pytest.mark.parametrize(
    "source",
    [
        "module._hooks.clear()",
        "getattr(module, '_hooks', None)",
        "vars(module)['_hooks']",
        "from torch._hooks import handle",
        "from torch import _hooks",
        "import torch._hooks",
    ],
)
def test_the_scan_finds_each_way_of_reaching_a_name(source):
    assert offences(source) == [("_hooks", 1)]


def test_every_private_name_still_exists_in_the_installed_libraries():
    version = tuple(int(part) for part in torch.__version__.split(".")[:2])
    gone = []
    for path, patterns in ALLOWED.items():
        names = names_relied_on(path, version)
        if importlib.metadata.version("trl").startswith("1.15."):
            names.discard("_get_image_inputs")
        assert names, f"{path} no longer needs to be allowed"
        unknown = sorted(names - words_in(patterns))
        gone += [f"{name} (used in {path})" for name in unknown if not is_native(name)]
    assert not gone, f"The installed libraries no longer have: {gone}"


def looked_for(source):
    """The words in a module's tables of names, and in its calls that require some."""
    words = set()
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Assign([ast.Name(name)]) | ast.Call(ast.Name(name)):
                if "NAMES_IN" in name or "require" in name:
                    words.update(re.findall(r"\w+", ast.unparse(node).replace("\\n", " ")))
    return words


@pytest.mark.parametrize("path", ["utils/torch_internals.py", "utils/dynamo.py", FSDP2_STATE])
def test_every_private_name_of_torchs_is_looked_for_before_it_is_used(path):
    guarded = looked_for(sources()[GUARD]) | looked_for(sources()[path])
    in_every_version = names_relied_on(path, (2, 11)) & names_relied_on(path, (2, 99))
    needed = set(filter(is_private, in_every_version)) - set(dir(torch.nn.Module()))
    assert needed - guarded - defined_in(sources()[path]) - OPTIONAL == set()

"""`trainer-rank sft` and its kin: TRL's own command line, with our trainer in its scripts.

A command runs in two kinds of process, which both read the arguments with TRL's parser:

1. The one that the user started hands them to TRL's command. That chooses a launcher as it always
   does, but finds our worker script where it looks for its own.
2. Each process that a launcher started calls `main` in TRL's script, which gets our trainer when it
   imports TRL's.

The worker's first argument is the name of the command. TRL's scripts refuse such an argument, and
the stock trainer is made to raise, so a release of TRL that gets past either step trains nothing.
"""

import argparse
import dataclasses
import difflib
import importlib
import importlib.resources
import json
import os
import subprocess
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from trainer_rank.errors import TrainerRankRuntimeSupportError
from trainer_rank.integrations import trl as ours
from trainer_rank.integrations.core import TrainerCore
from trainer_rank.integrations.settings import read_rank_options
from trainer_rank.utils.cleanup import Undo
from trainer_rank.utils.patching import patched, shadow

COMMANDS = {name.removesuffix("Trainer").lower(): name for name in ours.TRAINERS}

# Our worker script sets this variable. Of the others, torchrun sets the first, and
# `accelerate launch` sets the second even for one process.
IN_WORKER = "TRAINER_RANK_WORKER"
_SET_BY_LAUNCHERS = (IN_WORKER, "LOCAL_RANK", "ACCELERATE_DYNAMO_USE_FULLGRAPH")

_LEAST_BARE_BUDGET = 2**20  # a smaller number without a unit was not meant as bytes


class CommandError(Exception):
    """A failure that its message explains, with no need for a traceback."""


def run(command: str, arguments: Sequence[str], worker: Path) -> int:
    """Trains if a launcher started this process, and else launches `worker`. Returns the status."""
    is_launched = any(name in os.environ for name in _SET_BY_LAUNCHERS)  # before the file's `env`
    try:
        ours.import_trl()
    except ModuleNotFoundError as error:
        raise CommandError(error) from error
    script = importlib.import_module(f"trl.scripts.{command}")
    make_parser = partial(_make_parser, script.make_parser, command)
    arguments = [command, *arguments]
    configs, options, other_flags = _parse(make_parser(), arguments)
    if not is_launched:
        with patched([shadow(script, "make_parser", make_parser)]):
            return _launch(command, arguments, worker)
    if other_flags:
        raise CommandError(
            f"unknown arguments: {' '.join(other_flags)}. A launcher's own go before "
            "-m trainer_rank."
        )
    _train(script, COMMANDS[command], configs, options)
    return 0


def _make_parser(make_stock_parser: Any, command: str, **_: Any) -> Any:
    parser = make_stock_parser(prog=f"trainer-rank {command}")
    parser.usage = "%(prog)s [--config FILE] [--memory_budget SIZE] [options]"
    parser.description = (
        f"Runs `trl {command}` inside a memory budget. Each option may also be a key in the YAML "
        "file given to --config, and a flag overrides the file. The launcher gets its own options."
    )
    parser.add_argument("trainer_rank_command", help=argparse.SUPPRESS)
    add = parser.add_argument_group("trainer_rank").add_argument
    add(
        "--memory_budget",
        "--memory-budget",
        metavar="SIZE",
        help="The memory for activations and gradients in each process, such as 20GiB. Without "
        "it, the limit is what the device has free.",
    )
    add(
        "--rank_options",
        "--rank-options",
        type=_read_json,
        metavar="JSON",
        help='Other arguments of TrainerRank, such as \'{"log": "memory.jsonl"}\'.',
    )
    return parser


def _read_json(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"must be a JSON object; found {text!r}") from None


def _parse(parser: Any, arguments: list[str]) -> tuple[list[Any], dict[str, Any], list[str]]:
    """Returns TRL's configs, our trainer's two arguments, and the flags that are for neither."""
    import yaml  # type: ignore[import-untyped, unused-ignore]

    if arguments[-1] == "--config":
        parser.error("argument --config: expected one argument")
    try:
        *configs, added, from_file, other_flags = parser.parse_args_and_config(
            arguments, return_remaining_strings=True, separate_remaining_strings=True
        )
        budget = added.memory_budget if str(added.memory_budget).strip() else None
        budget_bytes = read_rank_options(budget, added.rank_options).get("memory_budget")
    except UnicodeDecodeError as error:
        raise CommandError(f"save the file given to --config as UTF-8: {error}") from error
    except (OSError, TypeError, ValueError, yaml.YAMLError) as error:
        raise CommandError(error) from error
    has_unit = str(budget).rstrip()[-1].isalpha()
    if budget_bytes is not None and budget_bytes < _LEAST_BARE_BUDGET and not has_unit:
        raise CommandError(
            f"memory_budget is {budget} bytes, because it has no unit. Write one, as in 20GiB."
        )
    options = {"memory_budget": budget_bytes, "rank_options": added.rank_options}
    names = [field.name for config in configs for field in dataclasses.fields(config)]
    for flag in from_file[::2]:  # each is followed by its value
        _check_launch_key(flag.removeprefix("--"), [*names, *options])
    return configs, options, other_flags


def _check_launch_key(key: str, script_keys: list[str]) -> None:
    """Raises for a key of the file that no launcher knows either. TRL's scripts would ignore it."""
    from accelerate.commands.launch import launch_command_parser
    from torch.distributed.run import get_args_parser

    known = ["accelerate_config"]
    for parser in (launch_command_parser(), get_args_parser()):
        known += vars(parser.parse_args(["script"]))
    if key.replace("-", "_") not in known:
        similar = difflib.get_close_matches(key.lower(), script_keys + known, n=1)
        hint = f"Did you mean {similar[0]}?" if similar else "See --help."
        raise CommandError(f"the file given to --config has the unknown key {key!r}. {hint}")


def _launch(command: str, arguments: list[str], worker: Path) -> int:
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from trl.cli import main

    stock_files = importlib.resources.files

    def files(package: Any) -> Any:
        if package == "trl.scripts":
            return SimpleNamespace(joinpath=lambda _: worker)
        return stock_files(package)

    try:
        with patched([shadow(importlib.resources, "files", files)]):
            return int(main([command, *arguments]))
    except ValueError as error:  # such as an unknown accelerate_config
        raise CommandError(error) from error
    except SignalException as error:  # torchrun has stopped its processes
        return 128 + int(error.sigval)
    except subprocess.CalledProcessError as error:
        if error.returncode > 0:  # the process has said why
            return error.returncode
        raise CommandError(f"training was ended by signal {-error.returncode}") from error
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        raise CommandError(
            f"the process of rank {rank} failed first, with status {failure.exitcode}. Any error "
            "that it gave is above."
        ) from error


def _train(script: Any, name: str, configs: list[Any], options: dict[str, Any]) -> None:
    from transformers import Trainer

    stock_train = Trainer.train

    def train(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(trainer, TrainerCore):
            raise TrainerRankRuntimeSupportError(
                f"TRL's script made the stock {type(trainer).__name__}, which would ignore the "
                "budget. Use an earlier TRL or a newer trainer_rank."
            )
        try:
            return stock_train(trainer, *args, **kwargs)
        except Exception:
            print(file=sys.stderr)  # or the error would continue the progress bar's line
            raise

    with (
        patched([shadow(ours.import_trl(), name, partial(getattr(ours, name), **options))]),
        Undo(partial(setattr, Trainer, "train", stock_train)),  # a class's namespace is read-only
    ):
        Trainer.train = train  # type: ignore[method-assign, assignment, unused-ignore]
        script.main(*configs)

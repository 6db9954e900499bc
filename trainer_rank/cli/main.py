"""The arguments, and the one place where an error becomes a line and an exit status."""

import argparse
import json
import os
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

from trainer_rank.carry.offload import Offload
from trainer_rank.cli import doctor, plan
from trainer_rank.cli.answer import Answer, NoRoom, describe
from trainer_rank.cli.capacity import MOST_TOKENS
from trainer_rank.cli.card import join_unit, parse_card
from trainer_rank.cli.report.page import render
from trainer_rank.cli.report.records import read_log
from trainer_rank.errors import TrainerRankMemoryError, TrainerRankRuntimeSupportError
from trainer_rank.integrations.trl import commands as training
from trainer_rank.utils.sizes import parse_bytes

_NAME = "trainer-rank"
_SIGNAL_STATUS = 128  # a shell adds the number of the signal that ended a program to this

Command = Callable[[argparse.Namespace], int]

# Training runs the user's code and TRL's, so any other error in it keeps its traceback.
_TRAINING_ERRORS = (training.CommandError, TrainerRankMemoryError, TrainerRankRuntimeSupportError)


class _Parser(argparse.ArgumentParser):
    """Reports bad usage in one line, as every other error is."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see --help)\n")


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command, and returns its exit status."""
    arguments = _parser().parse_args(join_unit(sys.argv[1:] if argv is None else argv))
    try:
        status: int = arguments.run(arguments)
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _SIGNAL_STATUS + signal.SIGPIPE
    except KeyboardInterrupt:
        return _SIGNAL_STATUS + signal.SIGINT
    except arguments.errors as error:
        if isinstance(error, OSError) and error.filename:
            _say("error", f"{error.filename}: {error.strerror}")
        else:
            _say("error", "\n".join([str(error), *getattr(error, "__notes__", [])]))
    return 1


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog=_NAME, description="Micro-batches that fit, for fine-tuning.")
    commands = parser.add_subparsers(required=True, dest="command", metavar="COMMAND")

    def command(name: str, run: Command, about: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=about, description=about, allow_abbrev=False)
        added.set_defaults(run=run, errors=(OSError, ValueError, RuntimeError))
        return added

    command("doctor", _doctor, "Show what is installed and loaded, and run a quick self-test.")

    planner = command("plan", _plan, "Show what fits on a card. No weights are read.")
    add = planner.add_argument
    add_size = planner.add_mutually_exclusive_group(required=True).add_argument
    add("model", metavar="MODEL", help="a Hugging Face name, or a folder with a config.json")
    add_size(
        "--card",
        metavar="SIZE",
        help="the GPU's whole memory, such as 24GiB. The weights, the optimizer's state and the "
        "CUDA context come out of it",
    )
    add_size(
        "--budget",
        metavar="SIZE",
        help="such as 20GiB. As with memory_budget, it holds activations and gradients; the "
        "weights and the optimizer's state are outside it",
    )
    add("--lora", type=int, metavar="R", help="train a LoRA of this rank on every linear layer")
    add(
        "--load-in-4bit",
        "--load_in_4bit",
        action="store_true",
        help="quantise the linear layers with bitsandbytes, for QLoRA",
    )
    add("--length", type=int, metavar="N", help="also say how one request of N tokens would run")
    add("--recompute", choices=("auto", "model"), default="auto", help="as TrainerRank's option")
    add("--checkpointing", action="store_true", help="switch on the model's own checkpointing")
    add(
        "--offload",
        default="auto",
        metavar="WHERE",
        help="where the state of chunks may wait: auto (host memory for a GPU), off, or a folder",
    )
    add(
        "--dtype",
        choices=("auto", "float32", "bfloat16", "float16"),
        default="auto",
        help="of the weights: the model's own by default. TRL loads float32 unless told",
    )
    add("--bf16", action="store_true", help="compute under bfloat16 autocast, as TRL does")
    add("--device", help="where to measure: cpu, cuda or cuda:N; a GPU by default, if there is one")
    add("--json", action="store_true", help="print one JSON object")

    add = command("report", _report, "Make one HTML page from a log.").add_argument
    add("log", metavar="LOG", type=Path, help="the file given to TrainerRank(log=...)")
    add("-o", "--output", metavar="FILE", type=Path, help="LOG with .html by default")

    for name in training.COMMANDS:
        # With another prefix than the dash, all that follows is left to TRL, even --help.
        about = f"Run `trl {name}` inside a memory budget."
        added = commands.add_parser(name, help=about, add_help=False, prefix_chars="+")
        added.add_argument("rest", nargs=argparse.REMAINDER)
        added.set_defaults(run=_train, errors=_TRAINING_ERRORS)
    return parser


def _doctor(_: argparse.Namespace) -> int:
    failed = False
    for finding in doctor.examine():
        print(f"{finding.subject:21}{_one_line(finding.text)}", flush=True)
        failed |= finding.failed
    return int(failed)


def _plan(arguments: argparse.Namespace) -> int:
    if arguments.lora is not None and arguments.lora < 1:
        raise ValueError(f"--lora must be a rank of at least 1; found {arguments.lora}")
    if arguments.length is not None and not 1 <= arguments.length <= MOST_TOKENS:
        raise ValueError(f"--length must be from 1 to {MOST_TOKENS:,}; found {arguments.length}")
    question = plan.Question(
        arguments.model,
        lora_rank=arguments.lora,
        load_in_4bit=arguments.load_in_4bit,
        dtype=None if arguments.dtype == "auto" else arguments.dtype,
        bf16=arguments.bf16,
        checkpointing=arguments.checkpointing,
        recompute=arguments.recompute,
        offload=_offload(arguments.offload),
        length=arguments.length,
        device=arguments.device,
    )
    found: Answer | NoRoom
    if arguments.card is None:
        found = plan.within_budget(question, parse_bytes("--budget", arguments.budget))
    else:
        found = plan.on_card(question, parse_card(arguments.card))
    print(json.dumps(found, indent=2) if arguments.json else describe(found))
    return 1 if found["card"] and not found["card"]["fits"] else 0


def _offload(where: str) -> Offload:
    if where not in ("auto", "off") and not os.path.isdir(os.path.expanduser(where)):
        raise ValueError(f"--offload must be auto, off or an existing folder; found {where!r}")
    return Offload.parse(False if where == "off" else where)


def _report(arguments: argparse.Namespace) -> int:
    log: Path = arguments.log
    records, warnings = read_log(log)
    output: Path = arguments.output or log.with_suffix(".html")
    if output.exists() and output.samefile(log):
        raise ValueError(f"the page would overwrite the log {log}; name another with --output")
    for warning in warnings:
        _say("warning", warning)
    output.parent.mkdir(parents=True, exist_ok=True)
    output.write_text(render(log.name, records, warnings), "utf-8", errors="replace")
    print(output)
    return 0


def _train(arguments: argparse.Namespace) -> int:
    return training.run(arguments.command, arguments.rest, Path(__file__).with_name("worker.py"))


def _say(kind: str, message: str) -> None:
    print(f"{_NAME}: {kind}: {_one_line(message)}", file=sys.stderr)


def _one_line(message: str) -> str:
    return " ".join(line.strip() for line in message.splitlines() if line.strip())

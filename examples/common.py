"""What the recipes share: flags, loading, reading a data file, and the table that they print."""

import argparse
import json
import os
import random
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from trainer_rank import (
    ForwardInput,
    MicroBatchStats,
    PeakTracker,
    TrainerRankMemoryError,
    TrainerRankRuntimeSupportError,
)

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_BUDGET = "192MiB"  # small enough to force several micro-batches on the default data
# torchrun sets these.
PROCESS, PROCESSES = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def flags(
    description: str, data: str | None, per_step: int, model: str = DEFAULT_MODEL
) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--model", default=model, help="a Hugging Face name or a folder")
    if data:
        add("--data", type=Path, default=Path(__file__).with_name(data), help="a JSON Lines file")
    add("--budget", help=f"such as 2GiB; {DEFAULT_BUDGET}, or with --model or --data what is free")
    add("--steps", type=int, default=12)
    add("--per-step", type=int, default=per_step, help="records for each step of the optimizer")
    add("--learning-rate", type=float, default=5e-4)
    add("--seed", type=int, default=0)
    add("--output", type=Path, help="a folder for the trained adapter")
    return parser


def start(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """Reads the flags, chooses the device, and under torchrun joins the other processes."""
    args = parser.parse_args()
    if args.per_step < 1:
        parser.error(f"--per-step must be at least 1; found {args.per_step}")
    as_shipped = all(vars(args).get(name) == parser.get_default(name) for name in ("model", "data"))
    if args.budget is None and as_shipped:
        args.budget = DEFAULT_BUDGET
    if args.output:  # a bad folder fails now, and not after the last step
        args.output.mkdir(parents=True, exist_ok=True)
    random.seed(args.seed)
    torch.manual_seed(args.seed + PROCESS)
    args.device = torch.device("cpu")
    if torch.cuda.is_available():
        args.device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(args.device)
    if dist.is_torchelastic_launched():
        dist.init_process_group("nccl" if args.device.type == "cuda" else "gloo")
    return args


def read_records(path: Path, **fields: type) -> list[dict[str, Any]]:
    """JSON Lines: an object on each line, with these fields of these types."""
    records = []
    for number, line in enumerate(path.read_bytes().splitlines(), 1):
        if not line.strip():
            continue
        expected = f"{path}:{number}: expected"
        try:
            record = json.loads(line.decode("utf-8-sig"))
        except ValueError as error:
            raise ValueError(f"{expected} one JSON object a line, in UTF-8 ({error})") from None
        if not isinstance(record, dict):
            raise ValueError(f"{expected} one JSON object a line; found {record!r:.60}")
        for name, kind in fields.items():
            value = record.get(name)
            if kind is int and re.fullmatch(r"-?\d+(\.0)?", str(value)):  # "16" and 16.0 too
                value = record[name] = int(str(value).removesuffix(".0"))
            if type(value) is not kind or value == "":
                found = "none" if value is None else f"{value!r:.60}"
                raise ValueError(f'{expected} "{name}": {kind.__name__}; found {found}')
        records.append(record)
    if not records:
        raise ValueError(f"{path} has no records")
    return records


def dtype_on(device: torch.device) -> torch.dtype:
    half = device.type == "cuda" and torch.cuda.is_bf16_supported()
    return torch.bfloat16 if half else torch.float32


def load(name: str, device: torch.device) -> tuple[Any, Any]:
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype_on(device)).to(device)
    # Under a checkpoint's repetition penalty or min-p, samples would not be the policy's own.
    model.generation_config = GenerationConfig()
    return model, tokenizer


def load_with_lora(args: argparse.Namespace) -> tuple[Any, Any]:
    model, tokenizer = load(args.model, args.device)
    config = LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
    return get_peft_model(model, config), tokenizer


def distributed(model: Any) -> Any:
    return DistributedDataParallel(model) if dist.is_initialized() else model


def prompt_tokens(tokenizer: Any, text: str) -> list[int]:
    if not tokenizer.chat_template:
        return tokenizer.encode(text)
    chat = [{"role": "user", "content": text}]
    text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    return tokenizer.encode(text, add_special_tokens=False)


def exchange(tokenizer: Any, prompt: str, reply: str) -> ForwardInput:
    """A request that scores the reply and its end, and not the prompt."""
    completion = [*tokenizer.encode(reply, add_special_tokens=False), tokenizer.eos_token_id]
    return ForwardInput.from_completion(prompt_tokens(tokenizer, prompt), completion)


def draws(data: list[Any], args: argparse.Namespace) -> Iterator[list[Any]]:
    """Each step's records: the same in every process."""
    for _ in range(args.steps):
        yield random.sample(data, min(args.per_step, len(data)))


class Steps:
    """Steps the optimizer, and prints a row of the first process's figures."""

    def __init__(
        self, model: Any, args: argparse.Namespace, metric: str, also_trained: Iterable[Any] = ()
    ) -> None:
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._optimizer = torch.optim.AdamW([*trained, *also_trained], lr=args.learning_rate)
        self._model, self._args, self._number = model, args, 0
        self._print(f"{args.model} on {args.device}, budget {args.budget or 'all that is free'}")
        self._print(f"step  {metric:>6}  micro-batches  predicted MiB  measured MiB  tokens/s")

    def take(
        self, accumulate: Callable[..., tuple[float, list[MicroBatchStats]]], *arguments: Any
    ) -> None:
        began = time.perf_counter()
        with PeakTracker(self._args.device) as tracker:
            metric, stats = accumulate(*arguments)
        speed = sum(batch.logical_tokens for batch in stats) / (time.perf_counter() - began)
        self._optimizer.step()
        self._optimizer.zero_grad()
        self._number += 1
        predicted = max((batch.estimated_required_bytes for batch in stats), default=0)
        self._print(
            f"{self._number:4}  {metric:6.3f}  {len(stats):13}  {predicted / 2**20:13.1f}  "
            f"{tracker.peak_bytes / 2**20:12.1f}  {speed:8.0f}"
        )
        if self._number == self._args.steps and self._args.output and PROCESS == 0:
            self._model.save_pretrained(self._args.output)

    def _print(self, line: str) -> None:
        if PROCESS == 0:
            print(line, flush=True)


def run(main: Callable[[], None]) -> None:
    """A bad flag, file, model or budget ends in one line."""
    try:
        main()
    except (OSError, ValueError, TrainerRankMemoryError, TrainerRankRuntimeSupportError) as error:
        sys.exit(str(error))
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()

"""What the benchmarks share."""

import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def describe_machine() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    name = next((line.split(":")[1].strip() for line in lines if "model name" in line), "CPU")
    return f"{name}, {torch.get_num_threads()} threads, torch {torch.__version__}, float32"


def load_lora_model() -> Any:
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM
    from transformers.utils import logging

    logging.disable_progress_bar()
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    config = LoraConfig(r=8, target_modules="all-linear", init_lora_weights=False, lora_alpha=0.1)
    return get_peft_model(model, config)


def seconds(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def median_seconds(methods: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """The methods take turns, so that a slow spell of the machine falls on all of them."""
    times = [{name: seconds(method) for name, method in methods.items()} for _ in range(rounds)]
    return {name: statistics.median(one[name] for one in times) for name in methods}

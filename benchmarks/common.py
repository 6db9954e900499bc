"""What the benchmarks share."""

import re
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from trainer_rank import native

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPU_VOCABULARY = 151_936


def describe_machine(device: str = "cpu") -> str:
    if device != "cpu":
        return f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}, bfloat16"
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    name = next((line.split(":")[1].strip() for line in lines if "model name" in line), "CPU")
    return f"{name}, {torch.get_num_threads()} threads, torch {torch.__version__}, float32"


def load_lora_model() -> Any:
    from transformers import AutoModelForCausalLM
    from transformers.utils import logging

    logging.disable_progress_bar()
    torch.manual_seed(0)
    return _with_lora(AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32))


def random_lora_model(device: str) -> Any:
    return _with_lora(random_model(device))


def random_model(device: str) -> Any:
    """Qwen3-0.6B's sizes, in bfloat16. It needs no network."""
    from transformers import AutoModelForCausalLM, Qwen3Config

    torch.manual_seed(0)
    config = Qwen3Config(
        hidden_size=1024,
        intermediate_size=3072,
        num_hidden_layers=28,
        num_attention_heads=16,
        num_key_value_heads=8,
        head_dim=128,
        vocab_size=GPU_VOCABULARY,
        tie_word_embeddings=True,
    )
    with torch.device(device):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def random_hybrid_lora_model() -> Any:
    """Qwen3.5's proportions at about 135M parameters, in float32. It needs no network."""
    from transformers import AutoModelForCausalLM, Qwen3_5TextConfig

    torch.manual_seed(0)
    config = Qwen3_5TextConfig(
        hidden_size=512,
        intermediate_size=1792,
        num_hidden_layers=20,
        layer_types=(3 * ["linear_attention"] + ["full_attention"]) * 5,
        num_attention_heads=4,
        num_key_value_heads=1,
        head_dim=256,
        linear_num_key_heads=8,
        linear_num_value_heads=8,
        vocab_size=60_000,
        tie_word_embeddings=True,
    )
    return _with_lora(AutoModelForCausalLM.from_config(config, dtype=torch.float32))


def _with_lora(model: Any) -> Any:
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=8, target_modules="all-linear", init_lora_weights=False, lora_alpha=0.1)
    return get_peft_model(model, config)


class ProcessGrowth:
    """Measures how far the process's resident memory rises above what it is now."""

    def __init__(self) -> None:
        native.extension().trim_heap()  # or a step could hide in the heap that the last one left
        Path("/proc/self/clear_refs").write_text("5")  # resets the highest resident memory
        self._start_bytes = self._highest_resident_bytes()

    @property
    def peak_bytes(self) -> int:
        return self._highest_resident_bytes() - self._start_bytes

    @staticmethod
    def _highest_resident_bytes() -> int:
        status = Path("/proc/self/status").read_text()
        return int(re.findall(r"VmHWM:\s+(\d+)", status)[0]) * 1024


def seconds(function: Callable[[], object]) -> float:
    start = now()
    function()
    return now() - start


def now() -> float:
    """The time at which a GPU has done all that it was given."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def median_seconds(methods: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """The methods take turns, so that a slow spell of the machine falls on all of them."""
    times = [{name: seconds(method) for name, method in methods.items()} for _ in range(rounds)]
    return {name: statistics.median(turn[name] for turn in times) for name in methods}

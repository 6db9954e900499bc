"""Times a GRPO update of SmolVLM-256M-Instruct with LoRA: one image and eight completions.

    python benchmarks/images.py [--default-tiling]

It compares TRL's `GRPOTrainer`, ours, and a plain loop that encodes the image once and shares
nothing else. All learn from the same completions, and the time of sampling those is left out. LoRA
adapts every linear layer, the tower's too, in float32 on the CPU.

The image is one tile of 512 pixels, as people choose on small hardware. By default the processor
would make 13 tiles of it. `--default-tiling` leaves it so, and takes about twelve times as long.
"""

import argparse
import os
import statistics
import tempfile
from collections.abc import Iterator
from typing import Any

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # it is read on import

import datasets
import torch
import transformers
import trl
from common import describe_machine, seconds
from peft import LoraConfig, get_peft_model
from PIL import Image
from trl_trainers import UNCHECKPOINTED, Steps
from trl_workloads import Settings, batches_of

from trainer_rank import PeakTracker
from trainer_rank.integrations import trl as ours

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "Describe the shapes in this picture, and say what they remind you of."
PICTURE = Image.effect_mandelbrot((640, 480), (-2.2, -1.2, 1.0, 1.2), 50).convert("RGB")
COMPLETIONS, TOKENS = 8, 32
TARGET, BUDGET, MOST_GRADIENT_ERROR = 4.0, "400MiB", 1e-3


def load_with_lora(name: str) -> Any:
    model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    torch.manual_seed(0)
    lora = LoraConfig(r=8, target_modules="all-linear", init_lora_weights=False, lora_alpha=0.1)
    return get_peft_model(model, lora)


def rewards(completion_ids: list[list[int]], **_: object) -> list[float]:
    return [float(sum(ids) % 5) for ids in completion_ids]


def gradient_of(model: Any) -> torch.Tensor:
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad])


class Updates(Steps):
    def on_pre_optimizer_step(self, *_: object, model: Any, **__: object) -> None:
        self.gradient = gradient_of(model)


class EncodingOnce:
    """GRPO's update by hand. The tower runs once, and the language model on eight whole rows."""

    def __init__(self, model: Any, processor: Any, completions: list[list[int]]) -> None:
        self._model, self._processor, self._completions = model, processor, completions
        self._times: list[float] = []

    def run(self) -> None:
        self._model.zero_grad()
        with PeakTracker("cpu") as self._tracker:
            self._times.append(seconds(self._update))
        self.gradient = gradient_of(self._model)

    def _update(self) -> None:
        model, completions = self._model, torch.tensor(self._completions)
        content = [{"type": "image", "image": PICTURE}, {"type": "text", "text": QUESTION}]
        prompt = self._processor.apply_chat_template(
            [{"role": "user", "content": content}],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        )
        encoded = model.get_image_features(prompt.pixel_values, prompt.pixel_attention_mask)
        ids = torch.cat([prompt.input_ids.expand(COMPLETIONS, -1), completions[:, :-1]], 1)
        rows = model.get_input_embeddings()(ids).masked_scatter(
            (ids == model.config.image_token_id)[..., None],
            torch.cat([*encoded.pooler_output] * COMPLETIONS),
        )
        logits = model(inputs_embeds=rows, logits_to_keep=TOKENS, use_cache=False).logits
        logprobs = logits.log_softmax(-1).gather(2, completions[..., None])
        scores = torch.tensor(rewards(self._completions))
        advantages = (scores - scores.mean()) / (scores.std() + 1e-4)
        (-advantages[:, None, None] * logprobs).mean().backward()

    @property
    def update_seconds(self) -> float:
        return statistics.median(self._times)

    def line(self, label: str) -> str:
        peak_mib = self._tracker.peak_bytes / 2**20
        return f"  {label:<67}{self.update_seconds:7.2f} s{peak_mib:7.0f} MiB"


def compare(args: argparse.Namespace, folder: str) -> Iterator[str]:
    turns: list[Any] = []
    tiling = {} if args.default_tiling else {"do_image_splitting": False}
    processor = transformers.AutoProcessor.from_pretrained(args.model, **tiling)
    row = {"prompt": [{"role": "user", "content": QUESTION}], "image": PICTURE}

    def updates(library: Any, settings: Settings, samples: bool = False, **options: Any) -> Updates:
        """The learning rate is 0, so that every update has the same gradient."""
        config = trl.GRPOConfig(
            folder,
            learning_rate=0.0,
            max_grad_norm=0.0,
            max_steps=1,
            num_generations=COMPLETIONS,
            max_completion_length=TOKENS,
            generation_kwargs={"min_new_tokens": TOKENS},
            bf16=False,
            use_cpu=True,
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
            report_to=[],
            **settings,
        )
        trainer = library.GRPOTrainer(
            load_with_lora(args.model),
            reward_funcs=rewards,
            args=config,
            train_dataset=datasets.Dataset.from_list([row]),
            processing_class=processor,
            **options,
        )
        return Updates(trainer, turns, samples=samples)

    yield f"{'first':>60}{'step':>9}{'update':>9}{'tensors':>11}{'process':>10}"
    whole = batches_of(COMPLETIONS, COMPLETIONS)
    limited = updates(ours, whole, samples=True, memory_budget=BUDGET).run(warms_up=True)
    yield limited.line(f"Ours, in a budget of {BUDGET}")

    candidates = {}
    for size in (1,) if args.default_tiling else (1, 2, 4):  # a row of 13 tiles takes 8 GiB
        label = f"batches of {size}, no checkpointing"
        candidates[label] = updates(trl, batches_of(size, COMPLETIONS) | UNCHECKPOINTED).run()
        yield candidates[label].line(f"TRL: {label}")
    label, best = min(candidates.items(), key=lambda pair: pair[1].update_seconds)
    del candidates

    unlimited = updates(ours, whole)
    by_hand = EncodingOnce(load_with_lora(args.model), processor, turns[0][0])
    for round_ in range(args.rounds):
        best.run()
        by_hand.run()
        unlimited.run(warms_up=round_ == 0)
    yield best.line(f"TRL's best: {label}")
    yield by_hand.line("A loop that encodes the image once")
    yield unlimited.line("Ours")

    ratio = best.update_seconds / unlimited.update_seconds
    verdict = "met" if ratio >= TARGET else "MISSED"
    yield f"  Our speed beside TRL's best: {ratio:.2f}. Target: {TARGET}, {verdict}"
    yield f"  Our speed beside the loop: {by_hand.update_seconds / unlimited.update_seconds:.2f}"
    for name, run in {"ours": unlimited, "ours in a budget": limited, "the loop": by_hand}.items():
        error = (run.gradient - best.gradient).norm() / best.gradient.norm()
        yield f"  The gradient of {name} differs from TRL's by {error:.1e}"
        if not error <= MOST_GRADIENT_ERROR:
            raise SystemExit("The gradients differ.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--default-tiling", action="store_true", help="13 tiles in place of one")
    parser.add_argument("--rounds", type=int, default=2, help="turns that the fastest take")
    parser.add_argument("--model", default=MODEL, help="another size of SmolVLM, or a folder")
    args = parser.parse_args()
    datasets.disable_progress_bars()
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()

    print(f"{describe_machine()}, TRL {trl.__version__}")
    tiles = "13 tiles" if args.default_tiling else "one tile"
    print(f"GRPO: {COMPLETIONS} completions of {TOKENS} tokens, for one image of {tiles}")
    with tempfile.TemporaryDirectory() as folder:
        for line in compare(args, folder):
            print(line, flush=True)


if __name__ == "__main__":
    main()

"""The model, data and settings with which the benchmarks of TRL build each trainer."""

import os
import random
from collections.abc import Iterable
from functools import cache
from typing import Any, NamedTuple

import datasets
import tokenizers
import torch
import transformers
import trl
from common import GPU_VOCABULARY, MODEL, random_model
from peft import LoraConfig

Settings = dict[str, Any]


class Sizes(NamedTuple):
    """What differs between the devices. Each `*_batches` has the sizes that TRL is tried with."""

    budget: str
    groups: int  # of GRPO with a long prompt. DPO has twice as many pairs
    completion: int  # the tokens in one of DPO's. GRPO samples half as many
    ragged_groups: int
    sequences: int  # of SFT
    longest: int  # of those
    grpo_batches: tuple[int, ...]
    ragged_batches: tuple[int, ...]
    dpo_batches: tuple[int, ...]
    sft_batch: int


SIZES = {
    "cpu": Sizes("400MiB", 1, 64, 4, 16, 512, (1, 2), (1, 2, 4), (1, 2), 1),
    "cuda": Sizes("8GiB", 16, 256, 16, 64, 2048, (16, 32), (64, 128), (8, 16), 8),
}


class Workload(NamedTuple):
    title: str
    name: str  # of the trainer
    targets: dict[str, float]  # our speed over that of TRL's best setting, for a step or its update
    rows: list[dict[str, str]]  # the dataset, which one step covers
    batch_rows: int  # what `per_device_train_batch_size` counts, in one step
    candidates: dict[str, Settings]  # for TRL's best setting
    sampled_tokens: int = 0  # in each completion, or in the longest possible
    is_ragged: bool = False


@cache
def tokenizer_for(device: str) -> Any:
    """A GPU's model has random weights, so its words are made up too."""
    if device == "cpu":
        return transformers.AutoTokenizer.from_pretrained(MODEL)
    words = {
        word: i for i, word in enumerate(["<pad>", "</s>", *map(str, range(2, GPU_VOCABULARY))])
    }
    made = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "<pad>"))
    made.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=made, pad_token="<pad>", eos_token="</s>"
    )


class Words:
    """Random text in which each word is one token."""

    def __init__(self, device: str) -> None:
        self.random = random.Random(0)
        if device == "cuda":
            self._words = [f" {number}" for number in range(2, GPU_VOCABULARY)]
            return
        tokenizer = tokenizer_for(device)
        words = (word for word in tokenizer.get_vocab() if word[0] == "Ġ" and word[1:].isalpha())
        texts = sorted(f" {word[1:]}" for word in words if word[1:].isascii())
        self._words = [text for text in texts if len(tokenizer.encode(text)) == 1]

    def __call__(self, count: int) -> str:
        return "".join(self.random.choices(self._words, k=count))


def batches_of(size: int, rows: int) -> Settings:
    return {"per_device_train_batch_size": size, "gradient_accumulation_steps": rows // size}


def workloads(device: str, shrink: int) -> dict[str, Workload]:
    text, sizes = Words(device), SIZES[device]
    prompt, completion = 512 // shrink, sizes.completion // shrink
    short_prompt, longest_completion = 64 // shrink, 128 // shrink

    def by_size(rows: int, batches: Iterable[int], **more: Any) -> dict[str, Settings]:
        return {f"batches of {size}": batches_of(size, rows) | more for size in batches}

    def prompts(count: int, length: int) -> list[dict[str, str]]:
        return [{"prompt": text(length)} for _ in range(count)]

    # TRL adds an EOS to the texts of DPO and SFT.
    pairs = [
        {"prompt": text(prompt), "chosen": text(completion - 1), "rejected": text(completion - 1)}
        for _ in range(2 * sizes.groups)
    ]
    count, shortest_half = sizes.sequences, sizes.longest // 32
    halves = [int(shortest_half * 16 ** (step / (count - 1))) // shrink for step in range(count)]
    ragged = [{"prompt": text(half), "completion": text(half - 1)} for half in halves]
    of_sft = by_size(count, [sizes.sft_batch], train_sampling_strategy="group_by_length")
    for label, settings in by_size(count, (2, 4), padding_free=True).items():
        of_sft[f"{label}, padding-free"] = settings
    of_sft["packing"] = batches_of(count // 16, count)
    of_sft["packing"] |= {"packing": True, "max_length": 2 * max(halves)}
    rows, ragged_rows = 8 * sizes.groups, 8 * sizes.ragged_groups
    return {
        "grpo": Workload(
            f"GRPO: {sizes.groups} x 8 completions of {completion // 2} tokens, for prompts of "
            f"{prompt}",
            *(
                "GRPO",
                {"step": 4.0, "update": 4.0, "first_update": 4.0},
                prompts(sizes.groups, prompt),
                rows,
            ),
            by_size(rows, sizes.grpo_batches),
            sampled_tokens=completion // 2,
        ),
        "grpo-ragged": Workload(
            f"GRPO: {sizes.ragged_groups} x 8 completions of up to {longest_completion} tokens, "
            f"for prompts of {short_prompt}",
            *("GRPO", {"step": 2.0}, prompts(sizes.ragged_groups, short_prompt), ragged_rows),
            by_size(ragged_rows, sizes.ragged_batches),
            sampled_tokens=longest_completion,
            is_ragged=True,
        ),
        "dpo": Workload(
            f"DPO: {len(pairs)} pairs, with prompts of {prompt} tokens and completions of "
            f"{completion}",
            *("DPO", {"update": 1.6}, pairs, len(pairs), by_size(len(pairs), sizes.dpo_batches)),
        ),
        "sft": Workload(
            f"SFT: {count} sequences of {2 * halves[0]} to {2 * halves[-1]} tokens, half of each "
            "scored",
            *("SFT", {"update": 1.1}, ragged, count, of_sft),
        ),
    }


def end_at_ragged_lengths(model: Any, longest: int) -> None:
    """Random text never ends, so each completion is ended at a length that its first two tokens
    choose, evenly from 3 to `longest`."""
    make_processors = model._get_logits_processor

    def with_ends(*arguments: Any, input_ids_seq_length: int, **keywords: Any) -> Any:
        def process(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            completions = ids[:, input_ids_seq_length:]
            lengths = 3 + completions[:, :2].sum(1) % (longest - 2)
            ends = completions.shape[1] + 1 >= lengths
            scores.masked_fill_(ends[:, None], -torch.inf)
            scores[:, tokenizer_for(model.device.type).eos_token_id].masked_fill_(ends, 0)
            return scores

        keywords["input_ids_seq_length"] = input_ids_seq_length
        processors = make_processors(*arguments, **keywords)
        processors.append(process)
        return processors

    model._get_logits_processor = with_ends


def give_completions(trainer: Any, length: int) -> None:
    """The trainer gets random completions, and samples nothing."""
    draws = random.Random(0)

    def sample(prompts: Any, *_: object, **__: object) -> tuple[list[list[int]], None, None]:
        return [draws.choices(range(100, 40_000), k=length) for _ in prompts], None, None

    trainer._generate_single_turn = sample


def quieten() -> None:
    os.environ["CI"] = "true"  # or TRL would report the run to its makers
    datasets.disable_progress_bars()
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()


def make_trainer(
    library: Any, work: Workload, device: str, settings: Settings, model: Any = None, **options: Any
) -> Any:
    """The learning rate is 0, so that every step of every trainer has the same gradient."""
    if work.sampled_tokens:
        options["reward_funcs"] = lambda completion_ids, **_: [ids[0] % 5 for ids in completion_ids]
        settings = settings | {
            "shuffle_dataset": False,
            "max_completion_length": work.sampled_tokens,
            "generation_kwargs": {"min_new_tokens": work.sampled_tokens},
        }
    if work.name == "SFT":
        settings = {"max_length": None} | settings
    config = getattr(trl, f"{work.name}Config")(
        learning_rate=0.0,
        bf16=device == "cuda",
        use_cpu=device == "cpu",
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
        report_to=[],
        **settings,
    )
    if model is None and device == "cpu":
        model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    elif model is None:
        model = random_model(device)
    if work.is_ragged:
        end_at_ragged_lengths(model, work.sampled_tokens)
    torch.manual_seed(0)
    lora = LoraConfig(r=8, target_modules="all-linear", init_lora_weights=False, lora_alpha=0.1)
    return getattr(library, f"{work.name}Trainer")(
        model,
        args=config,
        train_dataset=datasets.Dataset.from_list(work.rows),
        processing_class=tokenizer_for(device),
        peft_config=lora,
        **options,
    )

"""GRPO with LoRA in TRL. It is a stock TRL script, but for the line that imports the trainer.

It takes any flag of TRL's GRPOConfig, such as --max_steps or --per_device_train_batch_size. Each
line of --data is {"question": TEXT, "answer": INTEGER}.
"""

import re
from dataclasses import dataclass
from pathlib import Path

from datasets import Dataset
from peft import LoraConfig
from transformers import set_seed
from trl import TrlParser

from trainer_rank.integrations.trl import GRPOConfig, GRPOTrainer  # was: from trl import ...


@dataclass
class Inputs:
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    data: str = str(Path(__file__).with_name("arithmetic.jsonl"))


def correct(completions: list[list[dict[str, str]]], answer: list[int], **_: object) -> list[float]:
    """1 if the last number in a completion is the answer."""
    numbers = [re.findall(r"-?\d+", messages[0]["content"]) for messages in completions]
    return [float(found[-1:] == [str(right)]) for found, right in zip(numbers, answer, strict=True)]


def brief(completion_ids: list[list[int]], **_: object) -> list[float]:
    return [-len(ids) / 100 for ids in completion_ids]


def main() -> None:
    parser = TrlParser((Inputs, GRPOConfig), description=__doc__)
    parser.set_defaults(
        output_dir="trl-grpo",
        max_steps=8,
        per_device_train_batch_size=32,  # four prompts, with eight completions each
        max_completion_length=24,
        learning_rate=5e-4,
        bf16=False,
        logging_steps=1,
    )
    inputs, config = parser.parse_args_and_config()
    set_seed(config.seed)  # for the new adapter
    dataset = Dataset.from_json(inputs.data).map(
        lambda row: {"prompt": [{"role": "user", "content": row["question"]}]}
    )
    trainer = GRPOTrainer(
        model=inputs.model,
        args=config,
        reward_funcs=[correct, brief],
        train_dataset=dataset,
        peft_config=LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"),
    )
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    main()

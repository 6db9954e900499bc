"""GRPO samples and trains on conversations with tool calls as the stock trainer does."""

from pathlib import Path

import datasets
import pytest
import transformers
import trl
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.architectures import build
from tests.trl.trainers import assert_same_training, both, train

END = "<|im_end|>"
SETTINGS = {
    "max_steps": 1,
    "per_device_train_batch_size": 4,
    "max_completion_length": 200,
    "generation_kwargs": {"sequence_bias": [[[256], 4.0]]},  # towards END
}


def add(a: int, b: int) -> int:
    """Adds two numbers.

    Args:
        a: The first number.
        b: The second number.
    """
    return a + b


def byte_tokenizer():
    """It has a token for each byte, and a chat template that knows tools."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        eos_token=END,
        pad_token=END,
        model_input_names=["input_ids", "attention_mask"],
        chat_template=(Path(trl.__file__).parent / "chat_templates/qwen3.jinja").read_text(),
    )


class ScriptedTurns:
    """A random model calls no tool. So the first turn is given, with a call in all but one of the
    first process's rows."""

    def _generate_single_turn(self, prompt_ids, images, num_generations):
        if num_generations == 1:  # the turn after a tool's result
            return super()._generate_single_turn(prompt_ids, images, num_generations)
        turns = []
        for row in range(len(prompt_ids)):
            turn = "x" * (row + 1)
            if row and self.accelerator.process_index == 0:
                call = f'{{"name": "add", "arguments": {{"a": {7**row}, "b": 2}}}}'
                turn = f"<tool_call>\n{call}\n</tool_call>"
            turns.append(self._tokenizer.encode(turn + END))
        return turns, None, None


def train_with_tools(kind, **options):
    rows = [{"prompt": [{"role": "user", "content": f"sum {index}"}]} for index in range(4)]
    return train(
        kind,
        SETTINGS | {"beta": 0.0},
        model=build("llama", max_position_embeddings=2048),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=byte_tokenizer(),
        tools=[add],
        **options,
    )


@pytest.mark.slow
def test_conversations_with_tools_train_as_stock_in_half_the_memory():
    stock, ours = both("GRPO", ScriptedTurns)
    expected, loose = train_with_tools(stock), train_with_tools(ours)
    assert expected.logs[0]["tools/call_frequency"] == 0.75
    assert_same_training(loose, expected)
    assert [record["items"] for record in loose.passes("sampling")] == [3]
    budget_mib = loose.required_mib / 2
    tight = train_with_tools(ours, memory_budget=budget_mib * 2**20, turns=expected.turns)
    assert_same_training(tight, expected)
    assert tight.computed_twice and tight.highest("memory_peak_mib") <= budget_mib

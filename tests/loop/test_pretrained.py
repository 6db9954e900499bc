"""SmolLM2-135M-Instruct in float32: the plain model's numbers, and the shipped example."""

import copy
import re

import pytest
import torch

from tests.isolated import ROOT, run_python
from tests.reference import assert_matches, plain_results, train, with_lora
from trainer_rank import ForwardInput, TrainerRank
from trainer_rank.testing import cpu_memory_limit

pytestmark = pytest.mark.pretrained

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROLLOUTS = {
    "Name a large animal that lives in the sea.": [
        " The blue whale.",
        " A shark",
        " The blue one!",
    ],
    "What is seven plus five? Explain briefly.": [" Twelve, as 7 + 5 = 12.", " It is 13"],
    "Translate to French: good morning, my friend.": [" Bonjour, mon ami.", " Bon matin"],
}


def load(**options):
    """The model, and a group for each prompt."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    encode = AutoTokenizer.from_pretrained(NAME).encode
    return AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32, **options), [
        [ForwardInput.from_completion(encode(prompt), encode(text)) for text in completions]
        for prompt, completions in ROLLOUTS.items()
    ]


def checker(model, groups):
    # The reference is in float64: in float32 its own error, up to 7e-5, depends on the processor.
    expected = plain_results(copy.deepcopy(model).double(), groups)
    return lambda rank: assert_matches(model, rank, groups, *expected)


def test_full_training_whole_and_split():
    model, groups = load()
    check = checker(model, groups[:1])
    [whole] = check(TrainerRank(model))
    [split] = check(TrainerRank(model, max_child_tokens=14))
    assert split.subforward_count > whole.subforward_count == 1


def test_a_lora_loose_tight_split_and_checkpointed():
    model, groups = load(num_hidden_layers=8)  # of 30, which the test above has
    model = with_lora(model, lora_alpha=1)
    check = checker(model, groups)

    rank = TrainerRank(model)
    loose = check(rank)[-1]  # the first has one group, to measure the loss
    split = check(TrainerRank(model, max_child_tokens=14))
    assert max(stats.subforward_count for stats in split) > 1
    model.train().gradient_checkpointing_enable()
    check(TrainerRank(model, recompute="model"))
    model.eval()
    rank.memory_budget = 0.9 * loose.estimated_required_bytes
    tight = check(rank)
    assert len(tight) > 1 or tight[0].recomputed_layers
    with cpu_memory_limit(rank.memory_budget):
        train(TrainerRank(model, oom_retries=0), groups)


def test_the_example_trains_in_several_micro_batches_inside_its_budget():
    flags = ["--steps", "1", "--per-step", "3", "--budget", "150MiB"]
    lines = run_python(["examples/grpo.py", *flags]).stdout.splitlines()
    step, reward, micro_batches, predicted, measured, speed = map(float, lines[-1].split())
    assert step == 1
    assert 0 < reward < 1
    assert micro_batches > 1
    assert 0.7 * predicted < measured <= 150
    assert speed > 0


def test_the_readmes_snippet_takes_a_step():
    [snippet] = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    names = {}
    exec(snippet, names)
    assert names["loss"].isfinite()
    assert names["model"].lm_head.weight.grad.any()

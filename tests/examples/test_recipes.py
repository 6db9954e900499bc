"""The recipes in `examples/` and in the manual give the plain model's gradient, and run."""

import importlib
import json
import re
import shutil
import sys
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    AutoModelForSequenceClassification,
    GenerationConfig,
    PreTrainedTokenizerFast,
)

import trainer_rank
from tests.architectures import build
from tests.distributed.world import World
from tests.isolated import ROOT, run_python
from tests.media import families, processors
from tests.reference import (
    assert_matches_plain_model,
    assert_same_gradients,
    group,
    plain_output,
    take_gradients,
    tokens,
    with_lora,
)
from tests.trl.trainers import saved, words
from trainer_rank import TrainerRank
from trainer_rank.integrations import from_padded

with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(ROOT / "examples")
    common, distill, dpo, grpo, ppo, sft, sft_images = map(
        importlib.import_module, ("common", "distill", "dpo", "grpo", "ppo", "sft", "sft_images")
    )

# Sequences with 3 targets and with 100: a mean over a micro-batch would weigh them by the budget.
GROUPS = [group(10, [3, 100 - 30 * seed], seed) for seed in range(4)]
REQUESTS = [request for pair in GROUPS for request in pair]
REWARDS = torch.tensor([[1.0, 0.0], [0.2, 0.7], [0.5, 0.5], [0.0, 0.9]])
TOKENS = sum(int(request.target_mask.sum()) for request in REQUESTS)


def scores(model, pair):
    return torch.stack([plain_output(model, request).target_logprobs.sum() for request in pair])


def sft_case(model):
    loss = -scores(model, REQUESTS).sum() / TOKENS
    return loss, loss.item(), lambda rank: sft.accumulate_gradients(rank, REQUESTS)


def dpo_case(model):
    with torch.no_grad(), model.disable_adapter():
        reference = torch.stack([scores(model, pair) for pair in GROUPS])
    gains = torch.stack([scores(model, pair) for pair in GROUPS]) - reference
    loss = -(0.3 * (gains[:, 0] - gains[:, 1])).sigmoid().log().mean()
    return loss, loss.item(), lambda rank: dpo.accumulate_gradients(rank, GROUPS, 0.3)


def grpo_case(model):
    advantages = (REWARDS - REWARDS.mean(1, True)) / (REWARDS.std(1, keepdim=True) + 1e-4)
    loss = -(advantages.flatten() * scores(model, REQUESTS)).sum() / TOKENS
    mine = slice(common.PROCESS, None, common.PROCESSES)
    share = GROUPS[mine], REWARDS[mine]
    return loss, REWARDS.mean().item(), lambda rank: grpo.accumulate_gradients(rank, *share)


def distill_case(model):
    teacher, loss = build("qwen2", seed=1).requires_grad_(False), 0
    for request in REQUESTS:
        ids, rows = request.input_tokens[None], request.target_mask
        top = teacher(ids).logits[0, rows].topk(5)
        student = model(ids).logits[0, rows].log_softmax(-1).gather(1, top.indices)
        loss += torch.kl_div(student, top.values.softmax(-1)).sum() / TOKENS
    lessons = distill.teach(TrainerRank(teacher, max_child_tokens=100), REQUESTS, 5)
    return loss, loss.item(), lambda rank: distill.accumulate_gradients(rank, lessons)


def full_distill_case(model):
    teacher, loss = build("cohere", seed=1), 0  # which scales its logits
    for request in REQUESTS:
        ids, rows = request.input_tokens[None], request.target_mask
        taught = teacher(ids).logits[0, rows].softmax(-1).detach()
        loss += torch.kl_div(model(ids).logits[0, rows].log_softmax(-1), taught).sum() / TOKENS
    teacher = TrainerRank(teacher)
    lessons = distill.teach_full(teacher, REQUESTS)
    return loss, loss.item(), lambda rank: distill.accumulate_full_gradients(rank, lessons, teacher)


CASES = [sft_case, dpo_case, grpo_case, distill_case, full_distill_case]


@pytest.mark.parametrize("case", CASES)
def test_each_recipe_gives_the_plain_models_gradient_under_three_budgets(case):
    model = with_lora(build("llama"))
    loss, expected_metric, accumulate = case(model)
    loss.backward()
    expected, budget, counts = take_gradients(model), None, []
    for _ in range(3):
        metric, stats = accumulate(TrainerRank(model, memory_budget=budget))
        assert_same_gradients(take_gradients(model), expected)
        assert metric == pytest.approx(expected_metric, rel=1e-4)
        counts.append(len(stats))
        budget = 0.6 * max(batch.estimated_required_bytes for batch in stats)
    assert counts[0] < counts[1] < counts[2]


def plain_ppo_loss(model, value_head, old):
    """Token by token, with `old` for the model that sampled."""

    def completion(model, request):
        output = plain_output(model, replace(request, hidden_states=True))
        rows = request.target_mask
        return output.target_logprobs[rows], value_head(output.hidden_states[rows])[:, 0]

    rows = []
    for request, reward in zip(REQUESTS, REWARDS.flatten(), strict=True):
        logprobs, values = completion(model, request)
        with torch.no_grad():
            old_logprobs, old_values = completion(old, request)
            reference, _ = completion(old, replace(request, adapter=None))
        advantage, later = 0, reward
        for t in reversed(range(len(values))):
            error = later - ppo.KL_PENALTY * (old_logprobs[t] - reference[t]) - old_values[t]
            advantage, later = error + ppo.GAE_LAMBDA * advantage, old_values[t]
            rows.append((logprobs[t] - old_logprobs[t], values[t], advantage, advantage + later))
    changes, values, advantages, returns = map(torch.stack, zip(*rows, strict=True))
    advantages = ((advantages - advantages.mean()) / advantages.std(correction=0)).float()
    ratios = changes.exp()
    clipped = torch.where(advantages > 0, ratios > 1 + ppo.CLIP, ratios < 1 - ppo.CLIP)
    assert 0 < clipped.sum() < len(clipped) / 2
    return (ppo.VALUE_WEIGHT * (values - returns) ** 2 - ratios * advantages * ~clipped).mean()


def ppo_gives_the_plain_gradient(budget=None):
    model, old = with_lora(build("llama")), with_lora(build("llama"), seed=1)
    torch.manual_seed(0)
    value_head = torch.nn.Linear(32, 1)
    both = torch.nn.ModuleList([model, value_head])
    plain_ppo_loss(model, value_head, old).backward()
    expected, mine = take_gradients(both), slice(common.PROCESS, None, common.PROCESSES)

    sampler = TrainerRank(common.distributed(old), data="local")
    rollouts = ppo.roll_out(sampler, value_head, REQUESTS[mine], REWARDS.flatten()[mine])
    rank = TrainerRank(common.distributed(model), data="local", memory_budget=budget)
    stats = ppo.accumulate_gradients(rank, value_head, rollouts)
    assert_same_gradients(take_gradients(both), expected)
    return stats


def test_ppo_gives_the_plain_gradient_to_the_model_and_the_value_head_under_two_budgets():
    loose = ppo_gives_the_plain_gradient()
    tight = ppo_gives_the_plain_gradient(
        max(batch.estimated_required_bytes for batch in loose) // 2
    )
    assert len(loose) < len(tight)


def each_recipe_under_ddp():
    ppo_gives_the_plain_gradient()
    for case in CASES:
        model = with_lora(build("llama"))
        loss, expected_metric, accumulate = case(model)
        loss.backward()
        expected, data = take_gradients(model), "local" if case is grpo_case else "replicated"
        metric, stats = accumulate(TrainerRank(common.distributed(model), data=data))
        assert_same_gradients(take_gradients(model), expected)
        assert metric == pytest.approx(expected_metric, rel=1e-4)
    return sum(batch.logical_tokens for batch in stats)


@pytest.mark.slow
def test_each_recipe_gives_that_gradient_in_two_processes():
    world = World(2)
    try:
        assert all(world.run(each_recipe_under_ddp))
    finally:
        world.stop()


def run_the_manuals_block(heading, page="loop.md", **names):
    section = (ROOT / "docs" / page).read_text().split(f"## {heading}\n")[1]
    code = section.split("```python\n")[1].split("```")[0]
    variables = {**vars(trainer_rank), "torch": torch, "F": torch.nn.functional, **names}
    exec(code, variables)
    return variables


def test_the_manuals_qlora_has_the_plain_gradient(tmp_path):
    build("llama", hidden_size=64, intermediate_size=128).save_pretrained(tmp_path)
    made = run_the_manuals_block("QLoRA", "models.md", name=tmp_path, device="cpu")
    assert "Linear4bit" in repr(made["model"])
    assert_matches_plain_model(made["model"], made["rank"], [group(60, [30, 40], 0)])


def test_the_manuals_router_loss_is_the_models_own():
    model = build("mixtral", router_aux_loss_coef=2.0)
    ids = torch.stack([torch.cat([tokens(20, 0), tokens(9, seed)]) for seed in (1, 2, 3)])
    mask = torch.arange(29) < torch.tensor([[29], [22], [25]])
    batch = dict(input_ids=ids, attention_mask=mask, labels=ids.masked_fill(~mask, -100))
    model(**batch, output_router_logits=True).loss.backward()
    expected, rank = take_gradients(model), TrainerRank(model)
    run_the_manuals_block(
        "A router's loss", model=model, rank=rank, from_padded=from_padded, **batch
    )
    assert_same_gradients(take_gradients(model), expected)


def test_the_manuals_reward_model_has_the_plain_gradient():
    model = build("llama", auto=AutoModelForSequenceClassification, num_labels=1)
    pairs = [[request.input_tokens for request in pair] for pair in GROUPS]
    rewards = torch.cat([model(ids[None]).logits[0] for pair in pairs for ids in pair])
    (rewards[::2] - rewards[1::2]).sigmoid().log().mean().neg().backward()
    expected = take_gradients(model)
    run_the_manuals_block("A reward model", rank=TrainerRank(model), token_pairs=pairs)
    assert_same_gradients(take_gradients(model), expected)


def test_the_manuals_conversations_train_only_the_models_turns():
    model, advantages = build("llama"), torch.tensor([1.0, -0.5])
    prompt, call, result = tokens(12, 0).tolist(), tokens(5, 1).tolist(), tokens(7, 2).tolist()
    answers = [tokens(4, seed).tolist() for seed in (3, 4)]
    for answer, advantage in zip(answers, advantages, strict=True):
        ids = torch.tensor([prompt + call + result + answer])
        labels = torch.tensor([[-100] * 12 + call + [-100] * 7 + answer])
        (advantage * model(ids, labels=labels).loss / len(answers)).backward()
    expected, rank = take_gradients(model), TrainerRank(model)
    episodes = [(prompt, [(call, True), (result, False), (answer, True)]) for answer in answers]
    run_the_manuals_block(
        "Conversations with tools", rank=rank, episodes=episodes, advantages=advantages
    )
    assert_same_gradients(take_gradients(model), expected)


def test_the_reward_prefers_right_to_brief_and_both_to_either():
    rewards = [grpo.reward(text, 12) for text in ("12", "7 + 5 is 12", "13", "12 or maybe 120")]
    assert rewards == sorted(set(rewards), reverse=True)
    assert grpo.reward("3-15 is -12", -12) > 0.75 > grpo.reward("-12", 12)
    assert grpo.reward("It is 1,200.0.", 1200) > 0.75 > grpo.reward("3.12", 12)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A tiny model, with a tokenizer that has a token for each byte."""
    folder = tmp_path_factory.mktemp("model")
    alphabet = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<end>"]
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>").save_pretrained(folder)
    build("llama").save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def teacher(folder, tmp_path_factory):
    teacher = shutil.copytree(folder, tmp_path_factory.mktemp("teacher"), dirs_exist_ok=True)
    build("llama", seed=1).save_pretrained(teacher)
    return teacher


@pytest.fixture
def command(folder, monkeypatch):
    def run(recipe, *flags):
        monkeypatch.setattr(sys, "argv", ["recipe", *map(str, ("--model", folder, *flags))])
        common.run(recipe.main)

    return run


def rows(output):
    lines = [line.split() for line in output.splitlines() if re.match(r" +\d+ ", line)]
    return [[float(value) for value in line] for line in lines]


@pytest.mark.parametrize(
    ("recipe", "mode"), [(sft, []), (dpo, []), (distill, []), (distill, ["--full-vocabulary"])]
)
def test_each_recipe_learns_from_its_own_data(recipe, mode, command, teacher, capsys):
    flags = [*mode, "--steps", 2, "--per-step", 100, "--learning-rate", 0.001]
    command(recipe, *flags, *(["--teacher", teacher] if recipe is distill else []))
    first, second = rows(capsys.readouterr().out)
    assert second[1] < first[1]


def test_the_image_recipe_has_the_plain_gradient_and_shares_each_picture():
    model, processor = families.build("idefics3"), processors.processor("idefics3")
    pictures = [
        [sft_images.exchange(processor, picture, "7 8", answer) for answer in ("9", "10 11")]
        for picture in map(processors.image, (0, 1))
    ]
    loss = -sum(scores(model, picture).sum() for picture in pictures) / 10  # with the four ends
    loss.backward()
    expected = take_gradients(model)
    metric, stats = sft_images.accumulate_gradients(TrainerRank(model), pictures)
    assert_same_gradients(take_gradients(model), expected)
    assert metric == pytest.approx(loss.item(), rel=1e-4)
    assert all(batch.packed_tokens < 0.6 * batch.logical_tokens for batch in stats)


def test_the_image_recipe_learns_from_the_pictures_that_it_draws(command, capsys, tmp_path):
    families.build("idefics3").save_pretrained(tmp_path)
    processors.processor("idefics3").save_pretrained(tmp_path)
    command(sft_images, "--model", tmp_path, "--steps", 2, "--learning-rate", 0.005)
    first, second = rows(capsys.readouterr().out)
    assert second[1] < 0.95 * first[1]


def test_ppo_takes_two_steps_on_each_set_of_samples(command, capsys, tmp_path):
    command(ppo, "--steps", 3, "--per-step", 2, "--output", tmp_path)
    first, second, third = (row[1] for row in rows(capsys.readouterr().out))
    assert first == second != third
    adapter = load_file(tmp_path / "adapter_model.safetensors")
    assert all(weight.any() for name, weight in adapter.items() if "lora_B" in name)


def test_grpo_samples_from_the_policy_whatever_the_checkpoint_advises(folder, tmp_path):
    def sample(name):
        model, tokenizer = common.load(name, torch.device("cpu"))
        torch.manual_seed(0)
        [group], _ = grpo.sample_groups(
            TrainerRank(model), tokenizer, [{"question": "1?", "answer": 1}], model.device
        )
        return [request.target_tokens.tolist() for request in group]

    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    GenerationConfig(do_sample=True, repetition_penalty=1.5, min_p=0.2).save_pretrained(tmp_path)
    assert sample(tmp_path) == sample(folder)


@pytest.mark.parametrize(
    ("flags", "budget"),
    [([], "192MiB"), (["--data", "mine.jsonl"], None), (["--model", "m"], None)],
)
def test_the_small_budget_is_only_for_the_default_model_and_data(monkeypatch, flags, budget):
    monkeypatch.setattr(sys, "argv", ["recipe", *flags])
    assert common.start(common.flags("", "answers.jsonl", 1)).budget == budget


@pytest.mark.slow
def test_grpo_runs_under_torchrun(folder, tmp_path):
    launch = ["-m", "torch.distributed.run", "--nproc-per-node", "2", "--rdzv-backend", "c10d"]
    launch += ["--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    flags = ["--model", folder, "--steps", "2", "--per-step", "3", "--output", tmp_path]
    result = run_python(
        [*launch, "examples/grpo.py", *flags, "--budget", "4MB"],
        env={"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""},
    )
    printed = rows(result.stdout)
    assert [row[0] for row in printed] == [1, 2]  # by one process
    assert all(row[1] > 0 and row[4] <= 4 / 1.048576 for row in printed)
    adapter = load_file(tmp_path / "adapter_model.safetensors")
    assert all(weight.any() for name, weight in adapter.items() if "lora_B" in name)


def test_the_trl_recipe_trains_the_same_adapter_with_either_import(tmp_path, monkeypatch):
    """It is a stock TRL script with the README's change of import."""
    readme, source = ((ROOT / name).read_text() for name in ("README.md", "examples/trl_grpo.py"))
    [(stock_line, our_line)] = re.findall(r"```diff\n-(.*)\n\+(.*)\n```", readme)
    assert source.count("trainer_rank") == source.count(our_line) == 1

    model = shutil.copytree(saved("llama"), tmp_path / "model")
    tokenizer = words()
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    tokenizer.save_pretrained(model)
    monkeypatch.setenv("CI", "true")  # or TRL would report the run to its makers
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")

    def adapter(script, output):
        flags = f"--model {model} --output_dir {output} --max_steps 2 --use_cpu --optim sgd"
        monkeypatch.setattr(sys, "argv", ["recipe", *flags.split()])
        exec(script, {"__name__": "__main__", "__file__": str(ROOT / "examples/trl_grpo.py")})
        weights = load_file(output / "adapter_model.safetensors")
        return {name: weight for name, weight in weights.items() if "lora_B" in name}

    expected = adapter(source.replace(our_line, stock_line), tmp_path / "stock")
    assert all(weight.any() for weight in expected.values())
    assert_same_gradients(adapter(source, tmp_path / "ours"), expected)


def test_a_data_file_from_windows_is_read(tmp_path):
    record = {"prompt": "Caf\u00e9?\u2028", "completion": "Oui", "id": 7}
    line = json.dumps(record, ensure_ascii=False)
    (path := tmp_path / "data.jsonl").write_text(f"{line}\r\n \r\n{line}", "utf-8-sig")
    assert common.read_records(path, prompt=str, completion=str) == [record, record]


def test_whole_numbers_are_read_however_they_were_exported(tmp_path):
    (path := tmp_path / "data.jsonl").write_text('{"n": 16}\n{"n": 16.0}\n{"n": "-16"}\n')
    assert common.read_records(path, n=int) == [{"n": 16}, {"n": 16}, {"n": -16}]
    path.write_text('{"n": 16.5}')
    with pytest.raises(ValueError, match=r"found 16\.5"):
        common.read_records(path, n=int)


@pytest.mark.parametrize(
    ("contents", "flags", "message"),
    [
        ('\n{"prompt": "a", "completion": "b"', [], "data.jsonl:2: expected one JSON object"),
        ('[{"prompt": "a", "completion": "b"}]', [], "one JSON object a line; found"),
        ('{"prompt": "a", "response": "b"}', [], ':1: expected "completion": str; found none'),
        ('{"prompt": ["a"], "completion": "b"}', [], r"found \['a'\]"),
        ("", [], "has no records"),
        (None, [], "No such file"),
        ('{"prompt": "a", "completion": "b"}', ["--budget", "lots"], "memory_budget must be"),
        ('{"prompt": "a", "completion": "b"}', ["--budget", "1kB"], "memory"),
        ('{"prompt": "a", "completion": "b"}', ["--steps", 0, "--output", __file__], "File exists"),
    ],
)
def test_a_mistake_ends_in_one_line(command, tmp_path, contents, flags, message):
    if contents is not None:
        (tmp_path / "data.jsonl").write_text(contents)
    with pytest.raises(SystemExit, match=message):
        command(sft, "--data", tmp_path / "data.jsonl", *flags)

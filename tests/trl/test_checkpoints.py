"""A checkpoint carries the profiles, so a resumed run plans as the uninterrupted one does."""

import json
import shutil
from contextlib import closing
from pathlib import Path

import pytest
import torch

from tests.architectures import build
from tests.integrations import trainers as plain
from tests.reference import tokens
from tests.trl.trainers import dataset, load, train
from trainer_rank import ForwardInput, TrainerRank, TrainerRankWarning
from trainer_rank.integrations import trl as ours
from trainer_rank.integrations.checkpoints import CheckpointedProfiles
from trainer_rank.loop.budget import Budget, shared_room_bytes, sharing
from trainer_rank.testing import cpu_memory_limit
from trainer_rank.utils.messages import warn

FILE = "memory_profiles_0.json"
SAVING = {"save_strategy": "steps", "save_steps": 1}


def plans_after(step, run):
    """Every pass of the later steps, with all that was predicted and measured of it."""
    records = [record for record in run.all_records if record["step"] > step]
    varying = ("call", "seconds", "time", "writer", "step_peak_bytes")
    return [{key: value for key, value in r.items() if key not in varying} for r in records]


def same_weights(*runs):
    first, second = (run.trainer.model.state_dict() for run in runs)
    return all(torch.equal(weight, second[name]) for name, weight in first.items())


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def sft(folder, settings=None, **options):
    """With dropout, and in several micro-batches, so the plans decide the draws."""
    settings = SAVING | {"output_dir": str(folder)} | (settings or {})
    model = load(attention_dropout=0.3)
    return train(ours.SFTTrainer, settings, model=model, memory_budget="1.5MiB", **options)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return sft(tmp_path_factory.mktemp("whole"))


@pytest.fixture
def checkpoint(whole, tmp_path):
    first = Path(whole.trainer.args.output_dir, "checkpoint-1")
    return shutil.copytree(first, tmp_path / "moved")


def test_a_resumed_run_has_the_same_plans_and_draws_and_leaves_its_checkpoint_alone(
    whole, checkpoint, tmp_path
):
    before = contents(checkpoint)
    resumed = sft(tmp_path / "out", resume=str(checkpoint))
    assert len(resumed.records) > 1
    assert plans_after(1, resumed) == plans_after(1, whole)
    assert same_weights(resumed, whole)
    assert contents(checkpoint) == before


def test_a_checkpoint_without_profiles_starts_cold(checkpoint, tmp_path):
    (checkpoint / FILE).unlink()
    resumed = sft(tmp_path / "out", {"save_only_model": True}, resume=str(checkpoint))
    assert resumed.records[0]["cold_start"]
    assert FILE not in contents(tmp_path / "out" / "checkpoint-2")


def test_the_users_own_profile_loses_nothing_and_does_not_change_the_plans(tmp_path):
    path = tmp_path / "memory.json"

    def observations():
        [loss] = json.loads(path.read_text())["learned"]["losses"]
        return loss["loss"]

    whole = sft(tmp_path, rank_options={"profile": path})
    before = observations()
    resumed = sft(tmp_path, resume=str(tmp_path / "checkpoint-1"), rank_options={"profile": path})
    assert plans_after(1, resumed) == plans_after(1, whole)
    assert observations() == before + before[-len(resumed.records) :]


@pytest.mark.slow
def test_the_reference_and_the_floors_are_carried_too(tmp_path):
    def dpo(**options):
        settings = SAVING | {"output_dir": str(tmp_path), "save_total_limit": 2}
        settings |= {"train_sampling_strategy": "sequential", "loss_type": "aot"}
        data = dataset("DPO", 8)
        return train(ours.DPOTrainer, settings, train_dataset=data, memory_budget="2MiB", **options)

    whole, resumed = dpo(), dpo(resume=str(tmp_path / "checkpoint-1"))
    assert plans_after(1, resumed) == plans_after(1, whole)
    assert resumed.passes("reference")
    assert resumed.records[0]["floor_bytes"] > 0
    stored = json.loads((tmp_path / "checkpoint-2" / FILE).read_text())
    assert stored.keys() == {"policy", "reference"}


def test_the_mixin_resumes_from_the_last_checkpoint_with_its_profile(tmp_path):
    def run(resume):
        arguments = SAVING | {"output_dir": tmp_path, "gradient_accumulation_steps": 1}
        model = build("llama", attention_dropout=0.3)
        trainer = plain.make(plain.BudgetedTrainer, model, arguments=arguments)
        trainer.train(resume_from_checkpoint=resume)
        shutil.rmtree(tmp_path / "checkpoint-3")
        return trainer.model.state_dict()

    torch.testing.assert_close(run(resume=False), run(resume=True), rtol=0, atol=0)


def test_a_step_has_no_more_room_for_freeing_what_a_resumed_run_never_had():
    cpu = torch.device("cpu")
    with closing(Budget(cpu, None)) as call:
        batches = [torch.empty(4096, dtype=torch.uint8)]
        with closing(Budget(cpu, 2**20)) as step, sharing(step):
            batches[0] = torch.empty(1024, dtype=torch.uint8)
            assert shared_room_bytes(call) == 2**20 - 1024


def test_a_step_that_has_used_its_whole_budget_leaves_the_least_room():
    cpu = torch.device("cpu")
    with closing(Budget(cpu, 1024)) as step, sharing(step):
        _kept = torch.empty(2048, dtype=torch.uint8)
        with closing(Budget(cpu, 1024)) as call:
            assert shared_room_bytes(call) == 1


def loop(rank, extra_bytes=0):
    """Returns the statistics of each micro-batch."""
    stats = []
    items = [
        ForwardInput(input_tokens=ids, target_tokens=ids) for ids in map(tokens, [24] * 4, range(4))
    ]
    for batch in rank.forward_micro_batches(items):
        torch.empty(extra_bytes, dtype=torch.uint8)
        sum(output.target_logprobs.sum() for output in batch.outputs).backward()
        stats.append(batch.stats)
    return stats


def loaded(folder):
    profiles = CheckpointedProfiles(warn)
    profiles.load(folder, 0)
    return profiles


@pytest.fixture
def model(tmp_path):
    """Its profile is in a checkpoint in `tmp_path`."""
    rank = TrainerRank(model := build("llama"))
    loop(rank)
    CheckpointedProfiles(warn).save(tmp_path, 0, {"policy": rank})
    return model


def test_a_role_that_has_not_run_again_passes_its_profile_on(model, tmp_path):
    profiles = loaded(tmp_path)
    (tmp_path / FILE).unlink()  # as `save_total_limit` does
    profiles.save(tmp_path, 0, {})
    loaded(tmp_path).restore("policy", rank := TrainerRank(model))
    assert [stats.cold_start for stats in loop(rank)] == [False]


def test_a_failure_after_the_checkpoint_is_still_known_from_the_users_profile(model, tmp_path):
    def resumed():
        rank = TrainerRank(model, profile=tmp_path / "memory.json")
        loaded(tmp_path).restore("policy", rank)
        return rank

    with cpu_memory_limit("8MiB"):
        with pytest.raises(torch.OutOfMemoryError):
            loop(resumed(), extra_bytes=2**23)
        assert len(loop(resumed())) > 1


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda text: text[:100], "are damaged"),
        (lambda text: "[]", "are damaged"),
        (lambda text: text.replace('"chunk_rows"', '"rows"'), "of the policy in .* is damaged"),
        (lambda text: text.replace('"cpu"', '"H100"', 1), r"stale: .* device H100 \(now cpu\)"),
    ],
    ids=["cut short", "another file", "edited", "another device"],
)
def test_profiles_that_cannot_be_used_are_said_and_the_run_starts_cold(
    model, tmp_path, edit, message
):
    path, rank = tmp_path / FILE, TrainerRank(model)
    path.write_text(edit(path.read_text()))
    with pytest.warns(TrainerRankWarning, match=message):
        loaded(tmp_path).restore("policy", rank)
    assert loop(rank)[0].cold_start


def test_a_file_that_cannot_be_read_or_written_does_not_end_the_run(tmp_path):
    (tmp_path / FILE).mkdir()
    with pytest.warns(TrainerRankWarning, match="cannot be read"):
        profiles = loaded(tmp_path)
    with pytest.warns(TrainerRankWarning, match="cannot be written"):
        profiles.save(tmp_path, 0, {})

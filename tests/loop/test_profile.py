"""`profile=`: what survives a restart, and what happens to a file that cannot be used."""

import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.architectures import build
from tests.isolated import run_isolated
from tests.loop.test_floors import GROUP, floor, make_group
from tests.reference import allocate, request, train
from trainer_rank import TrainerRank, TrainerRankMemoryError, TrainerRankWarning
from trainer_rank.model.causal_lm import CausalLM
from trainer_rank.profiling.probe import Prober
from trainer_rank.utils.keys import digest

MB = 10**6
SAMPLES = Path(__file__).parents[1] / "samples"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "runs" / "memory.json"


def start(path, model=None, **options):
    return TrainerRank(model or build("llama"), profile=path, max_child_tokens=1, **options)


def learn(path, item=GROUP, model=None):
    train(start(path, model), [item], lambda _: allocate(9 * MB))


def stored(path):
    return json.loads(path.read_text())["learned"]


def test_a_restart_has_the_probes_the_loss_memory_and_the_floors(path, monkeypatch):
    first_model, model = build("llama"), build("llama")
    first = start(path, first_model)
    train(first, [GROUP], lambda _: allocate(9 * MB))
    first_model.zero_grad()
    monkeypatch.setattr(Prober, "traces", lambda *_: pytest.fail("The model was probed again."))
    restarted = start(str(path), model)
    for items in ([GROUP], [request(900, 0)]):
        before, after = (next(r.forward_micro_batches(items)).stats for r in (first, restarted))
        assert not after.cold_start
        assert after.estimated_required_bytes == before.estimated_required_bytes > 9 * MB
        assert after.floor_bytes == before.floor_bytes
    assert floor(restarted) > 9 * MB
    monkeypatch.undo()  # a stored probe is repeated before it refuses an item
    with pytest.raises(TrainerRankMemoryError):
        start(path, memory_budget=8 * MB).forward(GROUP)


def test_what_was_learned_before_an_error_is_saved(path):
    def body(_, calls=[]):  # noqa: B006
        calls.append(allocate(9 * MB).nbytes)
        return 1 / (2 - len(calls))

    with pytest.raises(ZeroDivisionError):
        train(start(path), [GROUP, GROUP], body)
    assert floor(start(path)) > 9 * MB


def edit(**fields):
    return lambda data: json.dumps(json.loads(data) | fields).encode()


def other_torch(data):
    return edit(key=json.loads(data)["key"] | {"torch": "1.0"})(data)


SPOILED = {
    "cut short": lambda data: data[: len(data) // 2],
    "is not JSON": lambda _: bytes(range(256)),
    "not written by trainer_rank": lambda _: b"[1, 2]",
    "format version 4": edit(version=4),
    "damaged": lambda data: data.replace(b'"probed":[1,', b'"probed":[2,'),
    r"stale: it was measured with torch 1\.0": other_torch,
}


@pytest.mark.parametrize("reason", SPOILED)
def test_an_unusable_file_warns_once_starts_cold_and_is_left_alone(path, reason):
    learn(path)
    path.write_bytes(data := SPOILED[reason](path.read_bytes()))
    model = build("llama")
    with pytest.warns(TrainerRankWarning, match=reason) as caught:  # noqa: PT031
        rank = start(path, model)
        [stats], _ = train(rank, [GROUP]), train(rank, [GROUP])
    assert len(caught) == 1
    assert stats.cold_start
    assert stats.floor_bytes == 0
    restarted = start(path)  # from the file beside it, and so with no warning
    assert 0 < floor(restarted) < 9 * MB
    restarted.reset_profile()
    assert path.read_bytes() == data


@pytest.mark.parametrize(
    ("other", "reason"),
    [
        (lambda: build("qwen2"), "model LlamaForCausalLM"),
        (lambda: build("llama", intermediate_size=128), "model LlamaForCausalLM"),
        (lambda: build("llama").bfloat16(), r"dtype float32 \(now bfloat16\)"),
    ],
)
def test_another_model_does_not_use_the_file_or_spoil_it(path, other, reason):
    learn(path)
    with pytest.warns(TrainerRankWarning, match=reason):
        [stats] = train(start(path, other()), [GROUP])
    assert stats.cold_start
    assert floor(start(path)) > 9 * MB


def test_other_weights_and_settings_that_take_no_memory_share_a_file(path):
    learn(path)
    assert floor(start(path, build("llama", seed=1, use_cache=False, pad_token_id=None))) > 9 * MB


def test_a_reset_empties_the_file_and_another_instance_does_not_bring_it_back(path):
    learn(path)
    other, rank = start(path), start(path)
    rank.reset_profile()
    assert floor(rank) == 0
    train(other, [make_group(lengths=(7, 8))])
    assert len(stored(path)["floors"]) == 1


def learn_many(path, worker):
    rank = start(path)
    for length in range(1, 13):
        train(rank, [make_group(lengths=(worker + 1, length))])


@pytest.mark.slow
def test_processes_that_share_a_file_lose_nothing_and_a_reader_never_sees_half(path):
    with ThreadPoolExecutor() as pool:
        workers = [pool.submit(run_isolated, learn_many, str(path), n) for n in range(2)]
        while not all(worker.done() for worker in workers):
            if path.exists():
                assert stored(path)["models"]
            else:  # they are still importing
                time.sleep(0.01)
        for worker in workers:
            worker.result()
    assert len(stored(path)["floors"]) == 24
    assert len(stored(path)["losses"][0]["loss"]) == 24


@pytest.mark.slow
def test_only_the_512_most_recently_used_floors_are_loaded(path):
    model = build("llama", num_hidden_layers=1)
    items = [make_group(lengths=(1 + i // 25, 1 + i % 25), no_grad=True) for i in range(600)]
    rank = start(path, model)
    for some in (items[:2], items[2:], items[:1]):
        train(rank, some)
    restarted = start(path, model)
    assert floor(restarted, items[0]) > floor(restarted, items[1]) == 0
    assert len(stored(path)["floors"]) == 600


def test_a_failed_write_warns_keeps_the_old_file_and_is_made_up_for(path, monkeypatch):
    learn(path)
    before, rank, small = path.read_bytes(), start(path), make_group(lengths=(7, 8))

    def disk_full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.warns(TrainerRankWarning, match="No space left"):
        train(rank, [small])
    monkeypatch.undo()
    assert path.read_bytes() == before
    train(rank, [request(5, 0)])
    assert floor(start(path), small) > 0


def test_an_empty_file_is_a_new_one_and_a_link_stays_a_link(tmp_path):
    (tmp_path / "real").touch()
    (tmp_path / "link").symlink_to("real")
    learn(tmp_path / "link")
    assert (tmp_path / "link").is_symlink()
    assert floor(start(tmp_path / "real")) > 9 * MB


def test_bad_paths_are_refused_at_once(tmp_path):
    with pytest.raises(ValueError, match="profile must be the path of a regular file"):
        start(tmp_path)
    with pytest.raises(TypeError, match="profile must be the path of a file; found bool"):
        start(True)
    with pytest.raises(ValueError, match="two files"):
        start(tmp_path / "both", log=tmp_path / "both")


@pytest.fixture(params=["v1", "v2", "v3", "v3-checkpointed"])
def restart(request, path):
    """Puts a sample at `path`, and gives a function that starts from it as its writer would.

    A sample is what `learn` wrote. Only its key is replaced, by that of the libraries here.
    """
    checkpointed = request.param.endswith("checkpointed")
    sample = (SAMPLES / f"profile-{request.param}.json").read_bytes()
    path.parent.mkdir()
    path.write_bytes(edit(key=CausalLM(build("llama")).identity())(sample))

    def restart(**options):
        model = build("llama")
        if checkpointed:  # its floor is for the plan in which the model checkpoints every layer
            model.train().gradient_checkpointing_enable({"use_reentrant": False})
            options["recompute"] = "model"
        return TrainerRank(model, profile=path, **options)

    return restart


def first_stats(rank):
    return next(rank.forward_micro_batches([GROUP])).stats


def test_each_sample_opens_whole(path, restart):
    sample, version = stored(path), json.loads(path.read_text())["version"]
    first_stats(restart(max_child_tokens=1))
    again = stored(path)  # written again, because the floor was used
    assert json.loads(path.read_text())["version"] == 3
    if version == 1:
        [model] = again["models"].values()
        assert {row.pop(10) for moments in model["envelopes"].values() for row in moments} == {0}
    if version < 3:
        [old], [new] = sample.pop("callers"), again.pop("losses")
        assert [loss.pop() for *_, loss in again["floors"]] == [0]  # for the phase after backward
        assert old["mix"] == new["signature"]
        for name in ("loss", "backward"):
            assert old[name] == [[*row[:3], row[-1]] for row in new[name]]
    assert again == sample


def test_each_sample_starts_warm(path, restart, monkeypatch):
    monkeypatch.setattr(Prober, "traces", lambda *_: pytest.fail("The model was probed again."))
    [(*_, peak_bytes, _)] = stored(path)["floors"]
    stats = first_stats(restart(max_child_tokens=1))
    assert (stats.cold_start, stats.floor_bytes) == (False, peak_bytes)
    assert stats.estimated_required_bytes == pytest.approx(1.1 * peak_bytes, rel=0.01)

    items = [request(100, i) for i in range(3)]  # their loss is known, and still counts
    [stats] = train(restart(), items)
    assert stats.estimated_required_bytes > 9 * MB


def test_each_samples_floor_gates_the_plan_that_it_was_recorded_for(path, restart):
    """The estimate alone comes to about the floor, so the floor is raised to tell them apart."""
    learned = stored(path)
    learned["floors"][0][2] = 20 * MB
    checksum = digest(json.dumps(learned, sort_keys=True))
    path.write_bytes(edit(learned=learned, checksum=checksum)(path.read_bytes()))

    rank = restart(max_child_tokens=1)
    recorded = first_stats(rank)
    assert (recorded.floor_bytes, recorded.estimated_required_bytes) == (20 * MB, 22 * MB)
    rank.memory_budget = 21 * MB
    other = first_stats(rank)
    assert other.floor_bytes == 0
    assert other.replayed_count + other.recomputed_layers > 0 == recorded.replayed_count

"""`rank.generate` gives what the model's own does, with less work and inside the budget."""

import copy

import pytest
import torch
from transformers import GenerationConfig, MaxLengthCriteria, PrefixConstrainedLogitsProcessor

from tests.architectures import VOCAB, build
from tests.model.test_scores import classifier
from tests.reference import allocate, request, with_lora
from tests.sampling.prompts import GREEDY, SAMPLING, prompts, records, seeded
from trainer_rank import PeakTracker, TrainerRank, TrainerRankMemoryError, TrainerRankWarning
from trainer_rank.testing import cpu_memory_limit

RESCALING = ["phi3_longrope", "llama_dynamic_rope"]  # past 32 tokens, so they are not forked
KINDS_OF_CACHE = [
    *("llama", "qwen3_moe", "deepseek_v3", "gpt2", "bloom"),
    *("mistral", "gemma2", "gpt_oss", "llama4_text"),  # with windows
    *("qwen3_5_text", "falcon_h1", "lfm2", "mamba2"),  # with recurrent states
]
ONLY_EAGER = ["gemma2", "gpt_oss", "mamba2", "bloom"]


@pytest.fixture
def log(tmp_path):
    return tmp_path / "log.jsonl"


def embedded(model):
    """A list that gets the shape of each forward's tokens."""
    shapes = []
    embeddings = model.get_input_embeddings()
    embeddings.register_forward_pre_hook(lambda _, args: shapes.append(tuple(args[0].shape)))
    return shapes


@pytest.mark.parametrize("name", KINDS_OF_CACHE)
def test_one_wave_gives_the_stock_tokens_and_a_twelfth_of_its_peak_is_kept(name, log):
    model = build(name, attention="eager" if name in ONLY_EAGER else "sdpa")
    rank, (ids, mask) = TrainerRank(model, log=log), prompts()
    expected, stock_bytes = seeded(model, ids, mask, **SAMPLING)
    state = torch.get_rng_state()
    assert torch.equal(seeded(rank, ids, mask, **SAMPLING)[0], expected)
    assert torch.equal(torch.get_rng_state(), state)

    rank.memory_budget = stock_bytes // 12
    found, peak_bytes = seeded(rank, ids, mask, **GREEDY)
    assert torch.equal(found, seeded(model, ids, mask, **GREEDY)[0])
    assert rank.memory_budget / 2 < peak_bytes <= rank.memory_budget
    assert len(records(log)) > 1 or records(log)[0]["chunk_count"]


@pytest.mark.parametrize("name", RESCALING)
def test_a_model_that_rescales_its_positions_runs_whole_forwards_in_waves(name):
    model, (ids, mask) = build(name), prompts((60,) * 3)
    expected, stock_bytes = seeded(copy.deepcopy(model), ids, mask, **GREEDY)
    found, peak_bytes = seeded(
        TrainerRank(model, memory_budget=stock_bytes // 2), ids, mask, **GREEDY
    )
    assert torch.equal(found, expected) and peak_bytes <= stock_bytes // 2


def test_each_prompt_is_computed_once_and_finished_rows_not_at_all():
    model, (ids, mask) = build("llama"), prompts(rows=1)
    shapes, rank = embedded(model), TrainerRank(model)
    expected, _ = seeded(model, ids, mask, **SAMPLING, num_return_sequences=6)
    seeded(rank, ids, mask, **SAMPLING, num_return_sequences=6)
    shapes.clear()
    found, _ = seeded(rank, ids, mask, **SAMPLING, num_return_sequences=6)
    assert torch.equal(found, expected)
    has_ended = torch.isin(found[:, 150:-1], torch.tensor(SAMPLING["eos_token_id"])).cumsum(1) > 0
    live_rows = (~has_ended).sum(0).tolist()
    assert shapes == [(3, 150), *((rows, 1) for rows in live_rows)] and live_rows[-1] < 12


def test_a_prompt_is_kept_for_its_rows_in_later_waves(log):
    model, (ids, mask) = build("llama", num_hidden_layers=6), prompts((200, 190), rows=7)
    shapes, rank = embedded(model), TrainerRank(model, log=log, memory_budget="1.6MiB")
    expected, _ = seeded(model, ids, mask, **GREEDY)
    seeded(rank, ids, mask, **GREEDY)
    shapes.clear()
    assert torch.equal(seeded(rank, ids, mask, **GREEDY)[0], expected)
    assert len(records(log)) >= 3
    assert sum(rows * columns for rows, columns in shapes if columns > 1) <= 2 * 200


def test_no_fewer_waves_would_fit_and_their_peaks_are_predicted(log):
    model = build("llama", attention="sdpa", num_hidden_layers=8)
    ids, mask = prompts((40,) * 5, rows=8)
    options = SAMPLING | dict(max_new_tokens=60, min_new_tokens=60, top_p=0.9)
    rank = TrainerRank(model, log=log)
    seeded(rank, ids, mask, **options)
    rank.memory_budget = int(records(log)[0]["estimated_required_bytes"] * 0.4)
    found, peak_bytes = seeded(rank, ids, mask, **options)
    assert len(records(log)) == 3 and peak_bytes <= rank.memory_budget
    for wave in records(log):
        assert 0.95 < wave["predicted_bytes"] / wave["peak_bytes"] < 1.2
    assert len(found.unique(dim=0)) == 40  # no wave repeats another's draws


def test_a_window_that_no_probe_fills_is_not_counted_as_the_whole_length(log):
    model, (ids, mask) = (
        build("mistral", sliding_window=64, num_hidden_layers=8),
        prompts((400,), 24),
    )
    seeded(TrainerRank(model, log=log, memory_budget="6MiB"), ids, mask, **GREEDY)
    [wave] = records(log)  # with all their keys, the rows would take 10 MiB
    assert wave["peak_bytes"] <= wave["estimated_required_bytes"]


@pytest.mark.parametrize(
    "options",
    [
        dict(num_beams=3, num_return_sequences=2),
        dict(num_beams=2, return_dict_in_generate=True, output_scores=True),
        dict(return_dict_in_generate=True, output_scores=True, output_logits=True),
        dict(cache_implementation="static"),
        dict(use_cache=False),
        dict(eos_token_id=[], repetition_penalty=1.3, prefill_chunk_size=32),
    ],
    ids=lambda options: "-".join(options),
)
def test_other_kinds_of_decoding_give_the_stock_result_in_one_wave_and_in_several(options, log):
    model = build("llama", attention="sdpa", num_hidden_layers=4)
    ids, mask = prompts((120, 40, 115, 120, 31, 118), rows=2)
    options = GREEDY | options
    if options["eos_token_id"] == []:
        model.generation_config.eos_token_id = options["eos_token_id"] = None
    expected, _ = seeded(model, ids, mask, **options)
    rank = TrainerRank(model, log=log)
    for is_tight in (False, True):
        found, peak_bytes = seeded(rank, ids, mask, **options)
        assert (len(records(log)) > 1) == is_tight
        assert peak_bytes <= (rank.memory_budget or peak_bytes)
        assert type(found) is type(expected)
        if torch.is_tensor(found):
            assert torch.equal(found, expected)
        else:
            for name in {"sequences", "sequences_scores", "beam_indices"} & expected.keys():
                torch.testing.assert_close(found[name], expected[name])
            assert len(found.scores) == len(expected.scores)
            steps = 1 if is_tight else None  # a wave's later scores are zeros, once it has ended
            torch.testing.assert_close(found.scores[:steps], expected.scores[:steps])
        rank.memory_budget = peak_bytes * 2 // 5


def test_the_users_functions_know_a_row_by_its_place_in_any_wave(log):
    model, (ids, mask) = build("llama"), prompts()
    options = GREEDY | dict(
        eos_token_id=2,
        logits_processor=[lambda _, scores: scores + 4 * torch.eye(VOCAB)[30:48]],
        stopping_criteria=[lambda ids, _: ids.shape[1] >= 152 + torch.arange(18) % 7],
        prefix_allowed_tokens_fn=lambda row, _: list(range(25 + row, 200)),
    )
    expected, stock_bytes = seeded(model, ids, mask, **options)
    rank = TrainerRank(model, log=log, memory_budget=stock_bytes // 12)
    assert torch.equal(seeded(rank, ids, mask, **options)[0], expected)
    assert len(records(log)) > 1 and len(expected[:, 150:].unique(dim=0)) == 18


class Counting:
    """Ends each row at a step of its own, and remembers that in its attributes."""

    def __init__(self):
        self.done = torch.zeros(18, dtype=torch.bool)

    def __call__(self, _ids, _scores):
        self.steps = getattr(self, "steps", 0) + 1
        self.done |= self.steps == 2 + torch.arange(18) % 7
        return self.done


def test_a_criterion_with_state_begins_anew_in_each_wave(log):
    model, (ids, mask) = build("llama"), prompts()
    by_row = PrefixConstrainedLogitsProcessor(lambda row, _: list(range(30 + 9 * row, 200)), 1)
    options = GREEDY | dict(eos_token_id=2, logits_processor=[by_row])
    expected, stock_bytes = seeded(model, ids, mask, **options, stopping_criteria=[Counting()])
    rank = TrainerRank(model, log=log, memory_budget=stock_bytes // 12)
    found, _ = seeded(rank, ids, mask, **options, stopping_criteria=[Counting()])
    assert torch.equal(found, expected) and len(records(log)) > 1


def test_the_plan_follows_a_criterion_that_replaces_the_length():
    model, (ids, mask) = build("llama"), prompts((20, 18), rows=9)
    model.generation_config.prefill_chunk_size = 8  # which the waves choose for themselves
    config = GenerationConfig(max_new_tokens=2, suppress_tokens=[2])
    options = dict(generation_config=config, stopping_criteria=[MaxLengthCriteria(90)])
    found, peak_bytes = seeded(TrainerRank(model, memory_budget="400KiB"), ids, mask, **options)
    assert torch.equal(found, seeded(model, ids, mask, **options)[0]) and found.shape[1] == 90
    assert peak_bytes <= 400 * 1024


def test_no_cache_is_returned_without_the_padding_that_the_sequences_have():
    model, (ids, mask) = build("llama", attention="sdpa"), prompts((300, 100), rows=4)
    options = GREEDY | dict(return_dict_in_generate=True, max_new_tokens=3, min_new_tokens=3)
    found, _ = seeded(TrainerRank(model, memory_budget="400KiB"), ids[4:], mask[4:], **options)
    lengths = [value.get_seq_length() for value in found.values() if hasattr(value, "layers")]
    assert lengths in ([], [302])  # without its padding, the batch would fit in one wave


def test_mixed_precision_costs_no_chunks_and_its_casts_are_counted():
    model = build("llama", attention="sdpa", intermediate_size=2048, num_hidden_layers=4)
    rank, (ids, mask) = TrainerRank(model, memory_budget="3.5MiB"), prompts()
    for _ in range(2):
        with torch.autocast("cpu", torch.bfloat16):
            assert seeded(rank, ids, mask, **GREEDY)[1] <= rank.memory_budget
    model.forward = torch.autocast("cpu", torch.bfloat16)(model.forward)  # as accelerate does
    assert seeded(rank, ids, mask, **GREEDY)[1] <= rank.memory_budget


def test_adapters_are_followed_and_the_model_and_config_are_left_as_they_were():
    model, (ids, mask) = with_lora(with_lora(build("llama")), "other", seed=1), prompts(rows=2)
    config = GenerationConfig(**SAMPLING, num_return_sequences=2)
    options, names = dict(generation_config=config), ["default", "other", "__base__"] * 2
    active, _ = seeded(model, ids, mask, **options)
    mixed, _ = seeded(model, ids, mask, **GREEDY, adapter_names=names)
    with model.disable_adapter():
        base, _ = seeded(model, ids, mask, **options)
    rank = TrainerRank(model)
    assert torch.equal(seeded(rank, ids, mask, **GREEDY, adapter_names=names)[0], mixed)

    model.train().gradient_checkpointing_enable()
    assert torch.equal(seeded(rank, ids, mask, **options, adapter=None)[0], base)
    assert torch.equal(seeded(rank, ids, mask, **options)[0], active)
    assert not torch.equal(active, base)
    assert model.training and model.is_gradient_checkpointing and config.num_return_sequences == 2


def test_a_model_that_mixes_its_rows_is_not_forked_and_still_keeps_to_the_budget():
    model, (ids, mask) = build("llama"), prompts((60, 50, 40))
    model.model.norm.register_forward_hook(lambda _, args, out: out + out.mean(0))
    expected, stock_bytes = seeded(model, ids, mask, **SAMPLING)
    rank = TrainerRank(model)
    with pytest.warns(TrainerRankWarning, match="computed for each row"):
        assert torch.equal(seeded(rank, ids, mask, **SAMPLING)[0], expected)
    rank.memory_budget = stock_bytes // 3
    assert seeded(rank, ids, mask, **SAMPLING)[1] <= stock_bytes // 3


def test_a_model_that_chunks_would_change_is_forked_without_them():
    model, (ids, mask) = build("llama"), prompts((60, 60, 60))

    def count_columns(_, args, out):
        return out + torch.arange(out.shape[1]).flip(0)[:, None]

    model.model.embed_tokens.register_forward_hook(count_columns)
    expected, stock_bytes = seeded(model, ids, mask, **GREEDY)
    with pytest.warns(TrainerRankWarning, match="computed in one forward"):
        found, _ = seeded(TrainerRank(model, memory_budget=stock_bytes // 6), ids, mask, **GREEDY)
    assert torch.equal(found, expected)


def test_a_call_that_cannot_be_planned_is_the_models_own_and_says_so():
    model, (ids, mask) = build("llama"), prompts((30,), rows=1)
    options = GREEDY | dict(prompt_lookup_num_tokens=3)
    with pytest.warns(TrainerRankWarning, match="with assisted generation"):
        found, _ = seeded(TrainerRank(model), ids, mask, **options)
    assert torch.equal(found, seeded(model, ids, mask, **options)[0])


def heavy_at_length(model, bytes_per_row):
    """From 100 tokens on, which no probe reaches, each row of a forward takes more memory."""

    def take(_, args, kwargs):
        if kwargs["position_ids"].max() >= 100:
            allocate(len(kwargs["input_ids"]) * bytes_per_row)

    model.model.register_forward_pre_hook(take, with_kwargs=True)


def test_a_wave_that_runs_out_of_memory_is_divided(log):
    model, (ids, mask) = build("llama"), prompts()
    expected, _ = seeded(model, ids, mask, **GREEDY)
    heavy_at_length(model, 2**19)
    with cpu_memory_limit("4MiB"):
        with pytest.raises(TrainerRankMemoryError, match="ran out of memory"):
            seeded(TrainerRank(model, oom_retries=0), ids, mask, **GREEDY)
        with pytest.warns(TrainerRankWarning, match="planned smaller"):
            found, _ = seeded(TrainerRank(model, log=log), ids, mask, **GREEDY)
    assert torch.equal(found, expected) and records(log)[0]["misses"]


def test_a_budget_that_was_passed_is_reported_and_then_kept():
    model, (ids, mask) = build("llama"), prompts()
    heavy_at_length(model, 2**19)
    rank = TrainerRank(model, memory_budget="4MiB")
    with pytest.warns(TrainerRankWarning, match="over the memory_budget"):
        seeded(rank, ids, mask, **GREEDY)
    assert seeded(rank, ids, mask, **GREEDY)[1] <= rank.memory_budget


def test_one_heavy_call_refuses_no_later_one_and_is_forgotten(log):
    model, (ids, mask) = build("llama"), prompts()
    rank, options = TrainerRank(model, memory_budget="8MiB", log=log), dict(max_new_tokens=1)
    heavy = [lambda ids, _: allocate(2**24).numel() < 0]
    with pytest.warns(TrainerRankWarning, match="over the memory_budget"):
        rank.generate(ids[:1, :9], **options, stopping_criteria=heavy)
    rank.generate(ids, mask, **options)
    assert len(records(log)) == 18
    rank.generate(ids, mask, **options)
    assert len(records(log)) == 1


def test_a_row_is_refused_only_if_it_really_outgrows_the_budget(log):
    model, (ids, mask) = build("llama", num_hidden_layers=8), prompts((150, 100), rows=1)
    rank, options = TrainerRank(model, memory_budget="400KiB", log=log), dict(max_new_tokens=9000)
    ending = GREEDY | options | dict(eos_token_id=list(range(2, 150)))
    assert torch.equal(seeded(rank, ids, mask, **ending)[0], seeded(model, ids, mask, **ending)[0])
    for endless in (dict(min_new_tokens=9000), dict(use_cache=False)):
        refusal = pytest.raises(TrainerRankMemoryError, match=r"9,000 new.*lower max_new_tokens")
        with PeakTracker("cpu") as tracker, refusal:
            rank.generate(ids, mask, **options, **endless)
        assert tracker.peak_bytes <= rank.memory_budget
        assert [record["outcome"] for record in records(log)] == ["refused"]
    with pytest.raises(TrainerRankMemoryError, match="Measuring the model"):
        TrainerRank(model, memory_budget=1000).generate(ids, mask, max_new_tokens=1)


def test_sampling_in_a_loops_body_shares_its_budget(log):
    model, (ids, mask) = build("llama"), prompts()
    rank = TrainerRank(model, memory_budget="8MiB", log=log)
    seeded(rank, ids, mask, **GREEDY)
    assert len(records(log)) == 1
    for _ in rank.forward_micro_batches([request(5, 0)], no_grad=True):
        held = allocate(7 * 2**20)
        _, peak_bytes = seeded(rank, ids, mask, **GREEDY)
        assert peak_bytes <= 2**20 and len(records(log)) > 1
        del held


def test_bad_input_is_named():
    rank, (ids, mask) = TrainerRank(build("llama")), prompts((9, 5), rows=1)
    for error, message, arguments in (
        (TypeError, "tensor of int64 or int32; found list", [ids.tolist()]),
        (TypeError, "found torch.float32", [ids.float()]),
        (ValueError, r"shape \[B, T\]", [ids[0]]),
        (ValueError, "at least one token", [ids[:, :0]]),
        (ValueError, r"attention_mask must have shape \[2, 9\]", [ids, mask[:1]]),
        (ValueError, rf"input_ids\[0, 0\] is {VOCAB}", [ids * 0 + VOCAB]),
    ):
        with pytest.raises(error, match=message):
            rank.generate(*arguments, max_new_tokens=2)
    with pytest.raises(ValueError, match="max_new_token'"):
        rank.generate(ids, mask, max_new_token=2)
    with pytest.raises(ValueError, match="a model that can generate"):
        TrainerRank(classifier()).generate(ids)
    assert rank.generate(ids[:0], max_new_tokens=2).shape == (0, 9)
    assert rank.generate(ids[:0], return_dict_in_generate=True).sequences.shape == (0, 9)

import json
import re
from html.parser import HTMLParser

import pytest
import torch

from tests.architectures import VOCAB, build
from tests.isolated import ROOT
from tests.reference import group, train, with_lora
from trainer_rank import ForwardInput, TrainerRank
from trainer_rank.testing import cpu_memory_limit
from trainer_rank.utils.sizes import format_bytes

SAMPLE = ROOT / "tests/samples/log-v1.jsonl"
RECORDS = [json.loads(line) for line in SAMPLE.read_text().splitlines()]
OF_A_TRAINER = SAMPLE.with_name("log-v1-trainer.jsonl").read_text()


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.source, self.tags, self._parts = path.read_text("utf-8"), [], []
        self.feed(self.source)
        self.text = " ".join(" ".join(self._parts).split())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self._parts.append(data)

    def path(self, kind):
        """The first shape of a series."""
        return next(a["d"] for tag, a in self.tags if tag == "path" and a["class"] == kind)

    def heights(self, kind):
        return [float(a) - float(b) for a, b in re.findall(r"M\S+ (\S+?)V(\S+?)h", self.path(kind))]


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


@pytest.fixture
def report(command, tmp_path):
    def run(content, name="run.jsonl"):
        log = tmp_path / name
        log.write_bytes(content if isinstance(content, bytes) else content.encode())
        status, out, err = command("report", log)
        assert (status, out) == (0, f"{log.with_suffix('.html')}\n")
        return Page(log.with_suffix(".html")), err

    return run


def test_the_samples_figures_are_on_the_page(report):
    page, warnings = report(SAMPLE.read_text())
    assert not warnings
    seconds = sum(record["seconds"] for record in RECORDS if record["outcome"] != "refused")
    for figure in (
        "Micro-batches 8 1 refused, 1 retried",
        "Fullest 88% 2.4 MiB of 2.7 MiB",
        "Predictions 100%",
        f"Sharing {1700 / 1300:.2f}",
        f"Speed {1700 / seconds:,.0f}",
        "Refused fbf65fda5bd2 4 2 3,000 17.1 MiB 2.9 MiB",
        "1 forward ran out of memory: [enforce fail",
        "memory 4 57%",
    ):
        assert figure in page.text


def test_bars_and_lines_are_to_one_scale(report):
    page, _ = report(SAMPLE.read_text())
    base = float(re.match(r"M\S+ (\S+?)V", page.path("measured"))[1])
    pixel = 3_000_000 / (base - float(re.match(r"M\S+ (\S+?)V", page.path("budget"))[1]))
    ran = [record for record in RECORDS if record["outcome"] != "refused"]
    predicted = [base - float(y) for y in re.findall(r"M\S+ (\S+?)h", page.path("predicted"))]
    for heights, field in (
        (page.heights("measured"), "peak_bytes"),
        (predicted, "predicted_bytes"),
    ):
        assert heights == pytest.approx([record[field] / pixel for record in ran], abs=0.2)


def test_a_trainers_log_shows_the_whole_step_and_each_pass(report):
    page, warnings = report(OF_A_TRAINER)
    assert not warnings and "all fitted" in page.text and "Writers" not in page.text
    assert "Peak of a step 796.1 KiB step 1, sampling; budget 878.9 KiB" in page.text
    assert "reward 1 0.03 s 665.0 KiB 756.9 KiB" in page.text
    assert "update 2 0.28 s 668.3 KiB 761.6 KiB" in page.text
    whole, own = page.heights("step"), page.heights("measured")
    assert whole[-1] / own[-1] == pytest.approx(779_856 / 607_364, rel=0.01)
    assert "Peak of a step" not in report(SAMPLE.read_text())[0].text


def test_a_step_over_its_budget_is_a_trouble_though_each_pass_fitted(report):
    page, _ = report(OF_A_TRAINER.replace("779856", str(2**20)))
    assert "1 step over budget" in page.text
    assert "The whole step peaked at 1.0 MiB: step 1, update." in page.text


def test_a_real_run_shows_its_splits_and_replays(report, tmp_path):
    rank = TrainerRank(build("llama"), memory_budget="3MB", log=tmp_path / "real.jsonl")
    tokens = torch.randint(VOCAB, (9, 200), generator=torch.Generator().manual_seed(0))
    requests = [ForwardInput(input_tokens=row, target_tokens=row) for row in tokens]
    stats = []
    for batch in rank.forward_micro_batches([requests[:1], requests[1:]]):
        sum(output.target_logprobs.sum() for item in batch.outputs for output in item).backward()
        stats.append(batch.stats)
    page, warnings = report((tmp_path / "real.jsonl").read_text())
    assert not warnings and "Split 1 1 with replays" in page.text
    split = max(stats, key=lambda batch: batch.subforward_count)
    share = max(page.heights("replayed")) / max(page.heights("children"))
    assert share == pytest.approx(split.replayed_count / split.subforward_count, abs=0.01)


def test_what_was_recomputed_chunked_and_offloaded_is_shown_beside_older_records(report):
    page, _ = report(SAMPLE.read_text())
    assert "Recomputation" not in page.text and "Chunked" not in page.text
    chunked = {"recomputed_layers": 3, "chunk_count": 40, "offloaded_bytes": 3 * 2**30}
    new = [RECORDS[1] | {"recomputed_layers": 12}, RECORDS[1] | chunked, RECORDS[3] | chunked]
    page, warnings = report(lines([RECORDS[0], RECORDS[0], *new]))  # the last was refused
    assert not warnings
    for row in ("Recomputed 2 50% 12 layers", "Chunked 1 25% 40 chunks", "Offloaded 1 25% 3.0 GiB"):
        assert row in page.text
    assert "40 3 3.0 GiB" in page.text
    many, few = page.heights("recomputed")
    assert many == pytest.approx(4 * few, abs=0.5)


def test_a_pair_under_two_adapters_is_not_a_split(report, tmp_path):
    rank = TrainerRank(with_lora(build("llama")), log=tmp_path / "real.jsonl")
    pair = [*group(9, [3, 4], 0), *group(9, [3, 4], 0, adapter=None, no_grad=True)]
    assert [stats.subforward_count for stats in train(rank, [pair])] == [2]
    page, _ = report((tmp_path / "real.jsonl").read_text())
    assert "Split 0 0 with replays" in page.text


@pytest.mark.parametrize(
    ("fields", "shown"),
    [
        ({"limited_by": "items"}, "Split 0 0 with replays Sharing"),
        ({"replayed_count": 1}, "Split 1 1 with replays Sharing"),
        ({}, "Split 0 to 1 0 with replays; this older log cannot tell"),
        ({"split": False}, "Split 0 0 with replays Sharing"),
        ({"split": True}, "Split 1 0 with replays Sharing"),
    ],
)
def test_only_what_is_known_to_be_split_counts_as_split(report, fields, shown):
    page, _ = report(lines([RECORDS[0] | {"subforward_count": 2} | fields]))
    assert shown in page.text


def test_a_run_whose_loss_ran_out_of_memory_is_not_said_to_have_fitted(report, tmp_path):
    rank = TrainerRank(build("llama"), log=tmp_path / "real.jsonl")
    requests = [ForwardInput(input_tokens=[1], target_tokens=[2])]

    def step():
        for _ in rank.forward_micro_batches(requests):
            torch.empty(10**7)

    with cpu_memory_limit(10**7), pytest.raises(torch.OutOfMemoryError):
        step()
    page, _ = report((tmp_path / "real.jsonl").read_text())
    assert "Micro-batches 1 1 out of memory" in page.text
    assert "Your loss or backward ran out of memory" in page.text


@pytest.mark.parametrize(
    ("fields", "said", "bars"),
    [
        ({"misses": []}, "Your loss or backward ran out", 1),
        ({}, "Your loss or backward ran out", 1),  # after a forward that was retried
        ({"estimated_required_bytes": 2755549}, "1 forward ran out", 0),
    ],
)
def test_running_out_in_the_loop_body_is_told_from_a_forward(report, fields, said, bars):
    page, _ = report(lines([RECORDS[4] | {"outcome": "out_of_memory"} | fields]))
    assert said in page.text
    assert len(page.heights("measured")) == len(page.heights("bad")) == bars


def test_micro_batches_that_were_kept_small_for_an_unknown_loss_are_explained(report):
    page, _ = report(lines([RECORDS[0] | {"limited_by": "loss_unknown"}, RECORDS[1]]))
    assert "loss_unknown 1 50% Your loss had not been measured" in page.text
    # Each reason's bars are painted over those of the one before.
    assert len(page.heights("by-loss_unknown")) - len(page.heights("by-padding")) == 1


def test_names_stay_text_and_nothing_is_fetched(report):
    name = '"><img src=x onerror=alert(1)></style></title><script>&amp;'
    fields = {"writer": name, "outcome": name, "limited_by": name, "misses": [{"error": name}]}
    fields |= {"pass": name, "step_peak_bytes": 1}
    page, _ = report(lines([RECORDS[0] | fields, RECORDS[1] | {"writer": "\ud800"}]), "<b>.jsonl")
    assert page.text.count(name) >= 6 and "Memory report <b>.jsonl" in page.text
    assert not {tag for tag, _ in page.tags} & {"script", "img", "link", "a", "iframe"}
    assert not any({"src", "href", "onerror"} & attributes.keys() for _, attributes in page.tags)
    assert not re.search(r"url\(|@import|https?:", page.source)


def test_a_line_cut_short_is_skipped_with_a_warning(report):
    whole = SAMPLE.read_text()
    page, warnings = report(whole[:-40])
    assert warnings == "trainer-rank: warning: skipped line 8: cut short, or not JSON\n"
    assert "Micro-batches 7" in page.text and "skipped line 8" in page.text
    page, warnings = report(whole[:-40] + "\n" + whole + "\0" * 100)  # a restart, and a power cut
    assert "skipped lines 8, 17" in warnings and "Micro-batches 15" in page.text


@pytest.mark.parametrize("value", ["12", -1, float("nan"), float("inf"), True, [1], 10**400])
def test_a_count_that_is_no_count_is_never_drawn(report, value):
    page, warnings = report(lines([*RECORDS, RECORDS[0] | {"peak_bytes": value}]))
    assert "skipped line 9: peak_bytes" in warnings and "Micro-batches 8" in page.text


def test_a_log_that_went_through_other_tools_gives_the_same_page(report):
    expected, _ = report(SAMPLE.read_text())
    floats = [{k: float(v) if type(v) is int else v for k, v in r.items()} for r in RECORDS]
    text = lines(record | {"added later": {}} for record in floats).replace("\n", "\r\n") + "\r\n"
    page, warnings = report(text.encode("utf-8-sig"))
    assert (page.source, warnings) == (expected.source, "")


def test_an_unknown_outcome_does_not_pass_for_a_success_in_silence(report):
    _, warnings = report(lines([RECORDS[0], RECORDS[3] | {"outcome": "Refused"}]))
    assert "the outcome is unknown on line 2" in warnings


def test_a_newer_version_is_read_with_a_warning(report):
    page, warnings = report(lines(record | {"version": 2} for record in RECORDS))
    assert "the log has version 2" in warnings
    assert "the log has version 2" in page.text and "Micro-batches 8" in page.text


@pytest.mark.parametrize(
    "fields",
    [
        RECORDS[3],
        {"budget_bytes": None, "available_bytes": 2**36},
        {name: 0 for name, value in RECORDS[0].items() if type(value) in (int, float)},
        {"outcome": "abandoned", "peak_bytes": None},
    ],
    ids=["only a refusal", "no budget", "all zero", "nothing measured"],
)
def test_one_odd_record_makes_a_page(report, fields):
    page, warnings = report(lines([RECORDS[0] | fields]))
    assert not warnings and "Micro-batches 1" in page.text
    assert not re.search(r"\b(nan|inf|None)\b", page.source)


def test_a_long_log_of_many_ranks_stays_small_and_hides_no_peak(report):
    records = [
        RECORDS[1]
        | {"time": 1.8e9 + i, "writer": f"w{i % 64}", "rank": i % 64, "peak_bytes": 10**6}
        for i in range(20_000)
    ]
    records[12_345]["peak_bytes"] = 4 * 10**6
    page, _ = report(lines(records))
    assert len(page.source) < 1_500_000
    assert "Micro-batches 20,000 1 over its limit" in page.text
    assert (
        f"Over its limit rank 57, w57 12,346 0 400 2.6 MiB 2.7 MiB {format_bytes(4 * 10**6)}"
        in (page.text)
    )
    assert "Predictions 0%" in page.text
    assert "rank 57, w57 312 1 0 0 140%" in page.text
    heights = page.heights("measured")
    assert heights.index(max(heights)) == 123 and max(heights) == pytest.approx(4 * min(heights))


def test_what_is_not_a_log_is_one_line(refusal, tmp_path):
    assert "No such file" in refusal("report", tmp_path / "absent")
    assert "Is a directory" in refusal("report", tmp_path)
    (tmp_path / "empty").touch()
    assert "it is empty" in refusal("report", tmp_path / "empty")
    profile = SAMPLE.with_name("profile-v1.json")
    assert "not a micro-batch's record" in refusal("report", profile, "-o", tmp_path / "page")
    assert [path.name for path in tmp_path.iterdir()] == ["empty"]


def test_the_page_goes_where_it_is_told_but_never_over_the_log(command, refusal, tmp_path):
    log = tmp_path / "log.html"
    log.write_text(SAMPLE.read_text())
    assert "would overwrite the log" in refusal("report", log)
    assert log.read_text() == SAMPLE.read_text()
    assert command("report", log, "--output", tmp_path / "new/page.html").status == 0
    assert "Micro-batches 8" in Page(tmp_path / "new/page.html").text

"""`trainer-rank sft` and its kin do what TRL's commands do, with our trainers and the budget."""

import importlib
import json
import os
import pkgutil
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import datasets
import pytest
import torch
import trl
import yaml
from safetensors.torch import load_file

from tests.architectures import build
from tests.isolated import ROOT
from tests.trl.trainers import dataset, words
from trainer_rank import TrainerRankRuntimeSupportError
from trainer_rank.cli import worker
from trainer_rank.integrations import trl as ours
from trainer_rank.integrations.trl.commands import COMMANDS, IN_WORKER

pytestmark = pytest.mark.filterwarnings("ignore:.*launched with `accelerate launch`:FutureWarning")

SAMPLING = dict(max_completion_length=6)
REWARDED = dict(SAMPLING, num_generations=2, reward_funcs=["tests.trl.trainers.reward"])
# The kind of each command's rows, and what it needs in its file.
KINDS = {
    "sft": ("SFT", {}),
    "dpo": ("DPO", {}),
    "kto": ("KTO", {}),
    "reward": ("Reward", {}),
    "grpo": ("GRPO", REWARDED),
    "rloo": ("RLOO", REWARDED),
    "distillation": ("GRPO", dict(SAMPLING, teacher_model_name_or_path="teacher")),
}


@pytest.fixture(autouse=True)
def _offline_in_a_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])  # GRPO's script adds to it
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("accelerate.commands.config.default_config_file", "absent")
    offline = dict(CI="true", HF_HUB_OFFLINE="1", HF_HOME=str(tmp_path / "cache"))
    with mock.patch.dict(os.environ, offline):
        yield


@pytest.fixture
def _launched():
    os.environ[IN_WORKER] = "1"


@pytest.fixture
def launches(monkeypatch):
    """What TRL's command would have started, as the arguments of each launcher."""
    started = {}

    def run(arguments, **_):
        started["python"] = arguments[1:]

    monkeypatch.setattr(subprocess, "run", run)
    monkeypatch.setattr("torch.distributed.run.run", lambda given: started.update(torchrun=given))
    monkeypatch.setattr(
        "accelerate.commands.launch.simple_launcher", lambda given: started.update(accelerate=given)
    )
    return started


def write_config(name="sft", **keys):
    """A file that the stock command would take, unless `keys` has one of ours."""
    settings = dict(
        model_name_or_path="model",
        datasets=[dict(path="json", data_files="train.jsonl")],
        output_dir="out",
        per_device_train_batch_size=8,
        max_steps=1,
        optim="sgd",
        learning_rate=0.1,
        bf16=False,
        use_cpu=True,
        save_strategy="no",
        report_to="none",
    )
    Path("run.yaml").write_text(yaml.safe_dump(settings | KINDS[name][1] | keys))


def write_model_and_data(name="sft"):
    for seed, folder in enumerate(["model", "teacher"]):
        build("llama", seed=seed).save_pretrained(folder)
        words().save_pretrained(folder)
    dataset(KINDS[name][0], count=8).to_json("train.jsonl")


def train_with_the_stock_script(name):
    script = importlib.import_module(f"trl.scripts.{name}")
    flags = ["--config", "run.yaml", "--output_dir", "stock"]
    torch.manual_seed(0)
    script.main(*script.make_parser().parse_args_and_config(flags, fail_with_unknown_args=False))


def assert_same_weights_as_stock():
    found, expected, before = (
        load_file(f"{folder}/model.safetensors") for folder in ("out", "stock", "model")
    )
    assert any((expected[key] - before[key]).abs().max() > 1e-4 for key in before if key in found)
    torch.testing.assert_close(found, expected, rtol=0, atol=2e-6)


def assert_kept_to(budget_bytes, log="memory.jsonl"):
    records = [json.loads(line) for line in Path(log).read_text().splitlines()]
    assert {record["budget_bytes"] for record in records} == {budget_bytes}
    assert max(record["peak_bytes"] for record in records) <= budget_bytes
    return records


@pytest.mark.usefixtures("_launched")
@pytest.mark.parametrize("name", COMMANDS)
def test_a_stock_file_trains_as_with_the_stock_script(command, name):
    write_model_and_data(name)
    write_config(name)
    train_with_the_stock_script(name)
    flags = "--memory_budget", "64MiB", "--rank_options", '{"log": "memory.jsonl"}'
    torch.manual_seed(0)
    status, _, err = command(name, "--config", "run.yaml", *flags)
    assert status == 0, err
    assert_same_weights_as_stock()
    assert_kept_to(64 * 2**20)
    assert isinstance(getattr(trl, COMMANDS[name]), type)


@pytest.mark.slow
def test_the_command_starts_a_process_that_trains_within_the_files_budget(command):
    write_model_and_data()
    write_config(memory_budget="1.5 MiB", rank_options={"log": "memory.jsonl"})
    os.environ["PYTHONPATH"] = str(ROOT)
    assert command("sft", "--config", "run.yaml").status == 0
    assert len(assert_kept_to(1.5 * 2**20)) > 1
    train_with_the_stock_script("sft")
    assert_same_weights_as_stock()


@pytest.mark.usefixtures("_launched")
def test_the_manuals_file_trains_and_a_flag_overrides_it(command):
    [text] = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/trl.md").read_text(), re.DOTALL)
    Path("run.yaml").write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    write_model_and_data()
    flags = "--model_name_or_path model --max_steps 1 --use_cpu --bf16 false --memory-budget 32 MiB"
    status, _, err = command("sft", "--config", "run.yaml", *flags.split())
    assert status == 0, err
    assert_kept_to(32 * 2**20)


@pytest.mark.parametrize(
    ("keys", "flags"),
    [({}, ["--num_processes", "2", "--cpu"]), ({"num_processes": 2}, ["--cpu"])],
)
def test_accelerates_options_reach_it(command, launches, keys, flags):
    write_config(env={"FROM_THE_FILE": 1}, accelerate_config="single_gpu", **keys)
    assert command("dpo", "--config", "run.yaml", *flags, "--memory_budget", "2GB").status == 0
    [given] = launches.values()
    assert given.num_processes == 2 and given.config_file.endswith("single_gpu.yaml")
    assert given.training_script == worker.__file__
    assert given.training_script_args == ["dpo", "--config", "run.yaml", "--memory_budget", "2GB"]
    assert os.environ["FROM_THE_FILE"] == "1"


@pytest.mark.parametrize("variable", ["LOCAL_RANK", "ACCELERATE_DYNAMO_USE_FULLGRAPH"])
def test_it_does_not_launch_again_under_a_launcher(command, launches, variable):
    os.environ[variable] = "-1"  # with any other rank, accelerate would look for its peers
    write_config(num_processes=2)
    with mock.patch("trl.scripts.sft.main") as script:
        assert command("sft", "--config", "run.yaml").status == 0
        status, _, err = command("sft", "--config", "run.yaml", "--num_processes", "2")
    assert status == 1 and "unknown arguments: --num_processes 2" in err
    assert script.call_count == 1 and not launches


@pytest.mark.usefixtures("_launched")
def test_an_empty_budget_means_none_and_replaces_the_files(command, monkeypatch):
    budgets = []
    monkeypatch.setattr(
        "trl.scripts.sft.main", lambda *_: budgets.append(trl.SFTTrainer.keywords["memory_budget"])
    )
    write_config(memory_budget="2GiB")
    assert command("sft", "--config", "run.yaml", "--memory_budget", "").status == 0
    assert budgets == [None]


def test_trls_own_script_refuses_what_the_worker_is_given():
    write_config()
    parser = importlib.import_module("trl.scripts.sft").make_parser()
    with pytest.raises(ValueError, match=r"not used .*\['sft'\]"):
        parser.parse_args_and_config(["sft", "--config", "run.yaml"], fail_with_unknown_args=False)


@pytest.mark.usefixtures("_launched")
def test_a_script_that_makes_the_stock_trainer_trains_nothing(command, monkeypatch):
    stock = trl.SFTTrainer

    def script(_, settings, *__):
        stock("model", args=settings, train_dataset=dataset("SFT", count=2)).train()

    monkeypatch.setattr("trl.scripts.sft.main", script)
    write_model_and_data()
    write_config()
    status, _, err = command("sft", "--config", "run.yaml")
    assert status == 1 and "error: TRL's script made the stock SFTTrainer" in err


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (b"memory_budget: 20G", "memory_budget must be a positive number of bytes"),
        (b"memory_budget: 20", "20 bytes, because it has no unit"),
        (b"memory_budget: true", "found bool"),
        (b"memory-budget: 20GiB", "unknown key 'memory-budget'. Did you mean memory_budget?"),
        (b"learning_rat: 0.1", "Did you mean learning_rate?"),
        (b"rank_options: {logs: a}", "found 'logs'"),
        (b"accelerate_config: absent", "absent is neither a file"),
        (b"memory_budget: [", '"run.yaml", line 3'),
        ("memory_budget: 20GiB".encode("utf-16"), "as UTF-8"),
    ],
)
def test_a_bad_file_is_refused_before_anything_starts(refusal, launches, text, said):
    Path("run.yaml").write_bytes(b"use_cpu: true\nbf16: false\n" + text)
    assert said in refusal("sft", "--config", "run.yaml")
    assert not launches


@pytest.mark.usefixtures("_launched")
def test_a_memory_error_is_one_line_with_its_note(command):
    write_model_and_data()
    write_config(memory_budget="10KiB")
    status, _, err = command("sft", "--config", "run.yaml")
    assert status == 1
    assert re.search(r"^trainer-rank: error: .*10\.0 KiB.* max_length", err, re.MULTILINE)


@pytest.mark.usefixtures("_launched")
def test_an_error_in_the_users_code_keeps_its_traceback(command, monkeypatch):
    write_config()
    monkeypatch.setattr("trl.scripts.sft.main", mock.Mock(side_effect=ValueError("theirs")))
    with pytest.raises(ValueError, match="theirs"):
        command("sft", "--config", "run.yaml")


def test_the_status_is_that_of_the_process_that_failed(command, monkeypatch):
    write_config()
    for status, expected, said in ((3, 3, ""), (-9, 1, "ended by signal 9")):
        failure = subprocess.CalledProcessError(status, "python")
        monkeypatch.setattr("trl.cli.main", mock.Mock(side_effect=failure))
        result = command("sft", "--config", "run.yaml")
        assert result.status == expected and said in result.err


def test_the_help_has_trls_options_and_ours(command):
    status, out, _ = command("grpo", "--help")
    assert status == 0 and out.startswith("usage: trainer-rank grpo")
    assert "--num_generations" in out and "--memory-budget" in out


def test_without_trl_it_says_what_to_install(refusal, monkeypatch):
    monkeypatch.setitem(sys.modules, "trl", None)
    assert 'pip install "trl>=' in refusal("sft", "--config", "run.yaml")


def test_any_other_name_is_trls_own():
    from trainer_rank.integrations.trl import ModelConfig, TrlParser, __version__, rewards

    assert (ModelConfig, TrlParser) == (trl.ModelConfig, trl.TrlParser)
    assert (__version__, rewards) == (trl.__version__, trl.rewards)
    with pytest.raises(ImportError, match="ModelKonfig"):
        from trainer_rank.integrations.trl import ModelKonfig  # noqa: F401


def test_no_module_of_ours_hides_a_name_of_trls():
    theirs = {*dir(trl), *(module.name for module in pkgutil.iter_modules(trl.__path__))}
    assert not theirs & {module.name for module in pkgutil.iter_modules(ours.__path__)}


def test_a_trainer_that_we_lack_raises_by_name(monkeypatch):
    monkeypatch.setattr(trl, "LaterTrainer", object, raising=False)
    for name in dir(trl):
        if name.endswith("Trainer") and name not in ours.TRAINERS:
            with pytest.raises(TrainerRankRuntimeSupportError, match=f"has no {name};"):
                getattr(ours, name)

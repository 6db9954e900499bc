"""The recipe is a stock TRL script with the README's change of import."""

import re
import shutil
import sys

from safetensors.torch import load_file

from tests.isolated import ROOT
from tests.reference import assert_same_gradients
from tests.trl.trainers import saved, words


def test_the_recipe_trains_the_same_adapter_with_either_import(tmp_path, monkeypatch):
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

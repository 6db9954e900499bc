"""Draws the README's picture of `trainer-rank report`, from a short GRPO run of SmolLM2-135M.

    python benchmarks/report_picture.py docs/report.png

It needs `chromium` on the path.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from trl_workloads import Words, Workload, batches_of, make_trainer, quieten

from trainer_rank.integrations import trl as ours

GROUPS, GROUP, LONGEST_COMPLETION = 3, 8, 24


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("picture", type=Path)
    parser.add_argument("--steps", type=int, default=4)
    args = parser.parse_args()
    quieten()
    text = Words("cpu")
    prompts = [{"prompt": text(text.random.randint(30, 200))} for _ in range(GROUPS * args.steps)]
    work = Workload("", "GRPO", {}, prompts, GROUPS * GROUP, {}, LONGEST_COMPLETION, is_ragged=True)
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "grpo.jsonl")
        settings = batches_of(GROUP, work.batch_rows) | {"beta": 0.04}
        settings |= {"output_dir": folder, "max_steps": args.steps}
        options = {"memory_budget": "400MiB", "rank_options": {"log": log}}
        make_trainer(ours, work, "cpu", settings, **options).train()
        subprocess.run([sys.executable, "-m", "trainer_rank", "report", log], check=True)
        browser = ["chromium", "--headless", "--no-sandbox", "--hide-scrollbars"]
        browser += ["--window-size=1170,882", f"--screenshot={args.picture.resolve()}"]
        subprocess.run([*browser, log.with_suffix(".html").as_uri()], check=True)


if __name__ == "__main__":
    main()

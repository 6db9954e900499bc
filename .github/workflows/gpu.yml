name: GPU

# Never for a pull request: that would run a stranger's code on the runner.
on:
  workflow_dispatch:
  push:
    branches: [main]

permissions:
  contents: read

# One test fills the card.
concurrency: gpu

jobs:
  qualify:
    # Without a runner the job would wait for a day, so a repository variable says that one exists.
    if: vars.HAS_GPU_RUNNER == 'true'
    runs-on: [self-hosted, linux, h200x2]
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - name: Install
        run: |
          source scripts/environment.sh
          use_environment .venv "$CUDA_TORCH" test,cupy
          python -m pip install --quiet liger-kernel trl
          echo "$PWD/.venv/bin" >>"$GITHUB_PATH"
      - name: Require two GPUs, or the NCCL tests would be left out
        run: python -c 'import torch; assert torch.cuda.device_count() >= 2'
      - name: Qualify
        run: scripts/qualify-gpu --report build/gpu-report.md
      - name: Show the report
        if: ${{ !cancelled() && hashFiles('build/gpu-report.md') != '' }}
        run: cat build/gpu-report.md >>"$GITHUB_STEP_SUMMARY"

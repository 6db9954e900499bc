name: CPU

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: cpu-${{ github.ref }}
  cancel-in-progress: true

jobs:
  checks:
    runs-on: ubuntu-24.04
    # For nvcc and the CUDA headers: the kernels are compiled, and their source runs on the host.
    container: nvidia/cuda:13.0.1-devel-ubuntu24.04
    timeout-minutes: 45
    steps:
      - name: Install Python and git
        run: apt-get update -qq && apt-get install -y -qq git python3-dev python3-venv
      - uses: actions/checkout@v4
      - name: Trust the checkout
        run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - name: Lint and test
        run: .ci/run

name: Newest releases

# The package has no upper bounds, so this is how a release that breaks something is noticed.
on:
  schedule:
    - cron: "23 5 * * 1,4"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  tests:
    runs-on: ubuntu-24.04
    # For nvcc, with which the head's kernels are compiled.
    container: nvidia/cuda:13.0.1-devel-ubuntu24.04
    timeout-minutes: 45
    steps:
      - name: Install Python and git
        run: apt-get update -qq && apt-get install -y -qq git python3-dev python3-venv
      - uses: actions/checkout@v4
      - name: Trust the checkout
        run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - name: Test
        run: scripts/test --newest

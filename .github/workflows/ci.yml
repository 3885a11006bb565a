name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        targets: [lint docs resolve, test, test-jobs, test-real, test-gguf, test-vllm-sync]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: constraints.txt
      - name: Install the sandbox, and what vLLM's CPU build loads
        # Ubuntu forbids the user namespaces that the sandbox needs. The runner has a Chromium and a compiler already.
        run: |
          sudo apt-get update && sudo apt-get install -y bubblewrap libnuma1
          sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: make ${{ matrix.targets }}

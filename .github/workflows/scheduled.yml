name: Long suites

on:
  schedule:
    - cron: "23 3 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  suite:
    runs-on: ubuntu-24.04
    timeout-minutes: 180
    strategy:
      fail-fast: false
      matrix:
        include:
          - { target: test-vllm, python: "3.11" }
          - { target: test-distributed, python: "3.11" }
          - { target: test-faults, python: "3.11" }
          - { target: test-bench, python: "3.11" }
          - { target: test-lowest, python: "3.12" }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - name: Make room
        # The environment holds a CUDA build of torch.
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - name: Install the sandbox, and what vLLM's CPU build loads
        run: |
          sudo apt-get update && sudo apt-get install -y bubblewrap libnuma1
          sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: make ${{ matrix.target }}
        env:
          PIP_NO_CACHE_DIR: "1"

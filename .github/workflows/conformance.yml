# A sharded conformance run on runners with no GPU. To use it in another project, copy it and set PACKAGE.
name: conformance

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

env:
  # What pip installs: a path, or "onnx-webgpu-conformance @ git+URL@COMMIT".
  PACKAGE: "."
  # Every shard needs the same seed. The other options come from [tool.conformance] in pyproject.toml.
  SEED: "1"

jobs:
  shard:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        shard: [1, 2, 3, 4]
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version: "3.14"
      - name: Install Mesa's software Vulkan driver
        run: |
          sudo apt-get update
          sudo apt-get install --yes --no-install-recommends libvulkan1 mesa-vulkan-drivers
      - name: Install conformance
        run: python -m pip install "$PACKAGE"
      - name: Run this shard
        env:
          SHARD: ${{ matrix.shard }}/${{ strategy.job-total }}
        # A shard succeeds if it wrote its report: the merged report gives the verdict and the summary.
        run: |
          GITHUB_STEP_SUMMARY='' conformance run --seed "$SEED" --shard "$SHARD" --out reports/shard ||
            test -f reports/shard/report.json
      - uses: actions/upload-artifact@v7
        with:
          name: conformance-shard-${{ matrix.shard }}
          path: reports/shard
          overwrite: true

  merge:
    needs: shard
    if: ${{ !cancelled() }}
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version: "3.14"
      - name: Install conformance
        run: python -m pip install "$PACKAGE"
      - uses: actions/download-artifact@v8
        with:
          pattern: conformance-shard-*
          path: reports/shards
      - name: Merge the shards
        run: conformance merge reports/shards/* --out reports/merged
      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() }}
        with:
          name: conformance-report
          path: reports/merged
          overwrite: true

# Fails a pull request that needs more card memory than its base. Copy it to .github/workflows/.
name: dryrun

on: pull_request

permissions:
  contents: read

jobs:
  memory:
    runs-on: ubuntu-24.04
    env:
      DRYRUN_CACHE_DIR: ${{ github.workspace }}/.dryrun-cache
    steps:
      - uses: actions/checkout@v5
        with:
          path: new
      - uses: actions/checkout@v5
        with:
          ref: ${{ github.event.pull_request.base.sha }}
          path: old
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"

      - name: Install
        env:
          # A repository variable: what pip should install npu-dryrun from, such as git+https://...
          NPU_DRYRUN: ${{ vars.NPU_DRYRUN }}
        run: |
          sudo apt-get update
          sudo apt-get install -y libabsl-dev libprotobuf-dev protobuf-compiler libboost-stacktrace-dev
          pip install "$NPU_DRYRUN" -r new/requirements.txt

      - name: Keep the compiled device between runs
        uses: actions/cache@v4
        with:
          path: .dryrun-cache
          key: dryrun-${{ vars.NPU_DRYRUN }}-${{ hashFiles('new/requirements.txt') }}

      - name: Run both versions
        run: |
          # A run that does not fit still writes its report, and the comparison judges it.
          (cd old && dryrun run --steps 3 --json ../old.json train.py) || true
          (cd new && dryrun run --steps 3 --json ../new.json --html ../report.html train.py) || true

      - name: Compare
        run: dryrun diff old.json new.json --threshold 2% >> "$GITHUB_STEP_SUMMARY"

      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: dryrun-report
          path: report.html

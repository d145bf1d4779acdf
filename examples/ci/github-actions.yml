# Checks a model on a self-hosted GPU runner. Copy it to .github/workflows/.
# This file has not been run on GitHub Actions.
name: model
on: [push]
jobs:
  check:
    runs-on: [self-hosted, gpu]
    strategy:
      matrix:
        precision: [tf32, fp16]
    steps:
      - uses: actions/checkout@v4
        with:
          lfs: true
      # Set the repository variable SHOAL_URL to Shoal's git URL.
      - run: |
          python3 -m venv .venv
          .venv/bin/pip install "dace-shoal[cuda13] @ git+${{ vars.SHOAL_URL }}"
      - run: .venv/bin/shoal check model.onnx --devices cuda --precision ${{ matrix.precision }} --junit report.xml
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: check-${{ matrix.precision }}
          path: |
            report.xml
            reproducer.*

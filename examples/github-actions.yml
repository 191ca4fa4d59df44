# Checks a library's GPU tests on a runner with no GPU, and shows findings on a pull request's lines.
# Save it as .github/workflows/tilewright.yml, and set the repository variable TILEWRIGHT_SOURCE to
# what pip installs tilewright from: a wheel's URL, or git+https://....
name: tilewright

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read
  security-events: write

jobs:
  check:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - uses: actions/cache@v4
        with:
          path: ~/.cache/tilewright
          key: tilewright-${{ github.sha }}
          restore-keys: tilewright-
      - name: Install
        env:
          TILEWRIGHT_SOURCE: ${{ vars.TILEWRIGHT_SOURCE }}
        run: pip install . pytest "$TILEWRIGHT_SOURCE"
      - name: Check
        run: pytest --tilewright --tilewright-sarif=tilewright.sarif
      - name: Upload the findings
        if: ${{ !cancelled() && hashFiles('tilewright.sarif') != '' }}
        uses: github/codeql-action/upload-sarif@v4
        with:
          sarif_file: tilewright.sarif
          category: tilewright

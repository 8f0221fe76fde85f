# The tests, with nothing pinned. tests.yml has the pinned releases.
name: Newest releases

on:
  schedule:
    - cron: "23 5 * * 1" # Mondays
  workflow_dispatch:

permissions:
  contents: read

jobs:
  tests:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    env:
      GATTN_PYTHON: python
      GATTN_UNTESTED_TRITON: "1" # compile the Hopper kernels under a Triton that has never run them, too
      PIP_NO_CACHE_DIR: "1"
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Install the newest releases
        id: install
        run: |
          # The CPU build spares the runner's disk gigabytes of CUDA libraries. It brings no Triton.
          python -m pip install --upgrade torch --index-url https://download.pytorch.org/whl/cpu
          # transformers caps kernels. Asked for both at once, pip could step back to an older transformers.
          python -m pip install --upgrade triton transformers
          # The first paragraph of the development environment, without its pins.
          sed -n '/^$/q; s/==.*//p' requirements-dev.txt | xargs python -m pip install
      - name: Print the versions
        run: python -m pip list --format freeze | grep -E '^(torch|triton|transformers|kernels)==' | tee -a "$GITHUB_STEP_SUMMARY"
      - name: Test
        run: ./run test -m "not thorough" -k "not test_the_installed_release_is_recorded"
      - name: Is this release of transformers recorded? If only this fails, nothing is broken
        if: ${{ !cancelled() && steps.install.outcome == 'success' }}
        run: ./run test tests/layers/test_releases.py
      - name: Build and load with the newest kernels, even if transformers does not allow it yet
        if: ${{ !cancelled() && steps.install.outcome == 'success' }}
        run: |
          python -m pip install --upgrade kernels
          python -m pip list --format freeze | grep '^kernels==' | tee -a "$GITHUB_STEP_SUMMARY"
          ./run test tests/packaging/test_build.py tests/packaging/test_loading.py

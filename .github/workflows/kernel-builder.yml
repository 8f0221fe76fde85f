name: kernel-builder

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-latest
    timeout-minutes: 120
    steps:
      - name: Make room for the CUDA build of torch
        run: sudo rm -rf /usr/share/dotnet /usr/local/lib/android /opt/ghc
      - uses: actions/checkout@v4
      - uses: DeterminateSystems/nix-installer-action@ef8a148080ab6020fd15196c2084a2eea5ff2d25
      - uses: cachix/cachix-action@1eb2ef646ac0255473d23a5907ad7b04ce94065c # v17
        with:
          name: huggingface
      - name: Build
        run: |
          nix run -L .#build-and-copy
          cp card.md build/CARD.md
      - name: Test the build, in Triton's interpreter
        run: nix run -L .#ci-test
      - uses: actions/upload-artifact@v4
        with:
          name: build
          path: build

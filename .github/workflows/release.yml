# Builds the sdist and every wheel, installs each, and attaches them to a draft release of the tag.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-24.04
    timeout-minutes: 180
    strategy:
      fail-fast: false
      matrix:
        include:
          - { variant: cpu, also: sdist, rows: "." }
          - { variant: cu128, rows: "^cu128" }
          - { variant: cu130, rows: "^cu130" }
    env:
      # One job builds for every Python, so that ccache compiles the kernels once.
      PYTHONS: --python python3.12 --python python3.10 --python python3.11 --python python3.13
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: |
            3.10
            3.11
            3.13
            3.12
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: ${{ runner.temp }}/bin/micromamba
          init-shell: none
      - name: Make room for several torches
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - name: Build, repair and check sizes
        run: |
          read -ra pythons <<< "$PYTHONS"
          PATH=$RUNNER_TEMP/bin:$PATH tools/build-wheel ${{ matrix.variant }} ${{ matrix.also }} "${pythons[@]}"
      - name: Install and run
        run: |
          read -ra pythons <<< "$PYTHONS"
          pip install uv
          tools/release/install_matrix.py '${{ matrix.rows }}' "${pythons[@]}" | tee -a "$GITHUB_STEP_SUMMARY"
        shell: bash
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.variant }}
          path: dist/*
          if-no-files-found: error

  release:
    if: github.ref_type == 'tag'
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          path: dist
          merge-multiple: true
      - run: gh release create "$GITHUB_REF_NAME" dist/* --draft --repo "$GITHUB_REPOSITORY"
        env:
          GH_TOKEN: ${{ github.token }}

name: Test and package

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

defaults:
  run:
    shell: bash

jobs:
  test-debian:
    name: Test on Debian, with simulated cards, and under Wine
    runs-on: ubuntu-24.04
    # The rig unpacks Debian's llama.cpp, so it needs Debian itself.
    container:
      image: python:3.11-bookworm
      options: --init
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - run: .ci/run

  test:
    name: Test on ${{ matrix.os }}
    strategy:
      fail-fast: false
      matrix:
        os: [windows-2025, macos-15]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      # The rig downloads this system's official llama.cpp release for the real-engine tests.
      - run: python bootstrap test

  package:
    name: Package on ${{ matrix.os }}
    strategy:
      fail-fast: false
      matrix:
        # A frozen app needs the C library that it was built with or a later one, so Linux is old.
        os: [ubuntu-22.04, windows-2025, macos-15]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - run: python bootstrap package

      - name: Install the .deb and use it
        if: runner.os == 'Linux'
        run: |
          sudo apt-get update
          sudo apt-get install --yes xvfb xdotool ./dist/*.deb
          xvfb-run --auto-servernum .venv/bin/python packaging/smoke.py /usr/bin/fitroom
      - name: Open the disk image and use the app
        if: runner.os == 'macOS'
        run: |
          hdiutil attach -nobrowse -mountpoint "$RUNNER_TEMP/image" dist/*.dmg
          .venv/bin/python packaging/smoke.py "$RUNNER_TEMP/image/Fitroom.app/Contents/MacOS/fitroom"

      - uses: actions/upload-artifact@v5
        with:
          name: fitroom-${{ runner.os }}
          path: |
            dist/fitroom-*
            dist/*.deb
          if-no-files-found: error

  installer:
    name: Make the Windows installer
    needs: package
    # NSIS's own build for Windows makes only 32-bit installers.
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
      - uses: actions/download-artifact@v6
        with:
          name: fitroom-Windows
          path: frozen
      - run: sudo apt-get update && sudo apt-get install --yes nsis
      - run: ./run package --installer-from frozen/*.zip
      - uses: actions/upload-artifact@v5
        with:
          name: fitroom-installer
          path: dist/*-setup.*
          if-no-files-found: error

  try-installer:
    name: Install, use and uninstall on Windows
    needs: installer
    runs-on: windows-2025
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - uses: actions/download-artifact@v6
        with:
          name: fitroom-installer
          path: dist
      - run: pip install --constraint constraints.txt psutil
      - run: python packaging/smoke.py dist/*-setup.exe

  release:
    name: Draft a release
    if: github.ref_type == 'tag'
    needs: [test-debian, test, package, try-installer]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v6
        with:
          path: dist
          merge-multiple: true
      - run: gh release create "$GITHUB_REF_NAME" dist/* --draft --generate-notes
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}

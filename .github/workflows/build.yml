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
    name: Test with real engines and simulated cards
    runs-on: ubuntu-24.04
    # The rig unpacks Debian's llama.cpp, so it needs Debian itself.
    container:
      image: python:3.11-bookworm
      options: --init
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - run: ./run test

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
      - name: Install NSIS
        if: runner.os == 'Windows'
        run: choco install nsis --yes --no-progress
      - run: python bootstrap package

      - name: Install the .deb and use it
        if: runner.os == 'Linux'
        run: |
          sudo apt-get update
          sudo apt-get install --yes xvfb xdotool ./dist/*.deb
          xvfb-run --auto-servernum .venv/bin/python packaging/smoke.py /usr/bin/fitroom
      - name: Run the installer and use the app
        if: runner.os == 'Windows'
        shell: pwsh
        run: |
          Start-Process -Wait (Get-Item dist\*-setup.exe).FullName -ArgumentList /S
          .venv\Scripts\python packaging\smoke.py "$env:LOCALAPPDATA\Programs\Fitroom\fitroom.exe"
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

  release:
    name: Draft a release
    if: github.ref_type == 'tag'
    needs: [test-debian, test, package]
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

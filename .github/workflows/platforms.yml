# Tests the library, the C binding and the wheel natively on Linux, Windows and macOS.

name: Platforms

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

env:
  CARGO_INCREMENTAL: "0"

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, windows-2025, macos-15]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v5
      - name: Let a user's processes read each other, as shm_method = read needs
        if: runner.os == 'Linux'
        run: sudo sysctl kernel.yama.ptrace_scope=0
      - name: Rust
        run: ulimit -n 4096 || true; cargo test --locked --no-fail-fast
      - name: C
        run: |
          cmake -S cmake -B build -DCMAKE_BUILD_TYPE=Debug -DANYCCL_TARGET_DIR="$GITHUB_WORKSPACE/target"
          cmake --build build
          cmake --install build --config Debug --prefix installed
          cmake -S bindings/c/tests/consumer -B consumer -DCMAKE_BUILD_TYPE=Release -DCMAKE_PREFIX_PATH="$GITHUB_WORKSPACE/installed"
          cmake --build consumer --config Release
          program=$(find consumer -type f \( -name operations -o -name operations.exe \))
          PATH="$PWD/installed/bin:$PATH" ANYCCL_BACKEND=shm target/debug/anyccl run -n 3 -- "$program"

  wheel:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, windows-2025, macos-15]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    defaults:
      run:
        shell: bash
    env:
      MACOSX_DEPLOYMENT_TARGET: "14.4"
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: PyO3/maturin-action@v1
        with:
          args: --release --locked --out dist
          manylinux: "2_28"
      - name: Install it, and use it
        run: |
          pip install dist/*.whl
          anyccl doctor
          anyccl run -n 2 -- python bindings/python/tests/exit_early.py | grep "rank 1 has left"
      - name: Train with PyTorch
        run: |
          pip install numpy torch --extra-index-url https://download.pytorch.org/whl/cpu
          USE_LIBUV=0 anyccl run -n 2 -- python bindings/python/examples/ddp.py
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.os }}
          path: dist

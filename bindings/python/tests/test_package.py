"""The wheel as it is installed: its command, its stubs, and its imports."""

import ctypes
import sys
from pathlib import Path

import anyccl
from support import program, run

ALL_REDUCE = "import anyccl, array; a = array.array('i', [21]); anyccl.connect().all_reduce(a); print(a[0])"


def test_the_command(tmp_path):
    (tmp_path / "anyccl.py").write_text("raise SystemExit('a file in the current folder was imported')")
    command = program("anyccl")
    assert anyccl.__version__ in run(command, "--version")
    assert "all_reduce" in run(command, "bench", "-b", "1K", "-e", "1K", cwd=tmp_path)
    assert run(command, "run", "-n", "2", "--", sys.executable, "-c", ALL_REDUCE).count("42") == 2
    assert "exited with code 3" in run(command, "run", "-n", "1", "--", "sh", "-c", "exit 3", status=3)


def test_an_exit_without_close_is_no_death():
    script = Path(__file__).with_name("exit_early.py")
    assert "rank 1 has left" in run(program("anyccl"), "run", "-n", "2", "--", sys.executable, script)


def test_the_stub_matches_the_native_module(tmp_path):
    assert "Success" in run(sys.executable, "-m", "mypy.stubtest", "anyccl._native", cwd=tmp_path)


def test_the_native_module_is_a_tuner_plugin():
    assert ctypes.c_char_p.in_dll(ctypes.CDLL(anyccl.NCCL_TUNER_PLUGIN), "ncclTunerPlugin_v6").value == b"anyccl"


def test_importing_needs_neither_torch_nor_numpy():
    assert "21" in run(sys.executable, "-c", "import sys; sys.modules.update(torch=None, numpy=None);" + ALL_REDUCE)
    run(sys.executable, "-c", "import anyccl, sys; assert not {'torch', 'numpy'} & set(sys.modules)")

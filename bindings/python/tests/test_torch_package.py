"""How the installed wheel registers itself with torch, tested in new programs."""

import os
import sys

import pytest
from support import EXAMPLES, TORCHRUN, run
from torch_support import HAS_PYTHON_BACKENDS, needs_torch, torch


@pytest.mark.parametrize("imports", ["anyccl, torch", "torch, anyccl"])
def test_torch_may_be_imported_before_or_after_and_never_shut_down(imports):
    use = "d.init_process_group('anyccl', store=d.HashStore(), rank=0, world_size=1); d.barrier(async_op=True)"
    assert run(sys.executable, "-c", f"import {imports}; d = torch.distributed; {use}") == ""


def in_new_program(code, status=0, **variables):
    prelude = "import sys, torch; d = torch.distributed; alone = dict(store=d.HashStore(), rank=0, world_size=1)\n"
    return run(sys.executable, "-c", prelude + code, status=status, env=os.environ | variables)


@needs_torch(2, 14)
def test_torch_finds_the_name_with_no_import():
    in_new_program("d.init_process_group('anyccl', **alone); torch.ops.anyccl.all_reduce_(torch.ones(1))")


@pytest.mark.parametrize("value", ["", "0"])
def test_being_installed_changes_nothing(value):
    code = "d.init_process_group('gloo', **alone); assert '_anyccl_autoload' in sys.modules\n"
    code += "assert 'anyccl' not in [*sys.modules, *d.Backend.backend_list]"
    in_new_program(code, ANYCCL_REPLACE_GLOO=value, GLOO_SOCKET_IFNAME="lo")


def test_replacing_gloo():
    code = f"""
for name in "gloo", "cpu:gloo", {"None" if HAS_PYTHON_BACKENDS or not torch.version.cuda else ""}:
    d.init_process_group(name, **alone)
    assert d.get_backend() == (name or "undefined")
    for group in d.group.WORLD, d.new_group(), d.new_group(backend="gloo"):
        assert group._get_backend(torch.device("cpu")).name() == "anyccl"
    d.monitored_barrier(group)
    torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))(torch.ones(1)).backward()
    d.destroy_process_group()
"""
    assert in_new_program(code, ANYCCL_REPLACE_GLOO=" True ") == ""
    assert "ANYCCL_REPLACE_GLOO = 'maybe'" in in_new_program("", status=1, ANYCCL_REPLACE_GLOO="maybe")


def test_the_ddp_example_under_torchrun(tmp_path):
    output = run(*TORCHRUN, EXAMPLES / "ddp.py", cwd=tmp_path)
    assert output.count("[1.0, 2.0, 3.0, 4.0]") == 2 and "no secret" not in output

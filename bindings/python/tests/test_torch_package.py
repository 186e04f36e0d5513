"""The wheel beside torch, in new programs."""

import sys

import pytest
from support import EXAMPLES, run

pytest.importorskip("torch")


@pytest.mark.parametrize("imports", ["anyccl, torch", "torch, anyccl"])
def test_torch_may_be_imported_before_or_after_and_never_shut_down(imports):
    use = "d.init_process_group('anyccl', store=d.HashStore(), rank=0, world_size=1); d.barrier(async_op=True)"
    assert run(sys.executable, "-c", f"import {imports}; d = torch.distributed; {use}") == ""


def test_the_ddp_example_under_torchrun(tmp_path):
    launch = "-m", "torch.distributed.run", "--nproc-per-node", "2", "--rdzv-backend", "c10d"
    address = "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"
    output = run(sys.executable, *launch, *address, EXAMPLES / "ddp.py", cwd=tmp_path)
    assert output.count("[1.0, 2.0, 3.0, 4.0]") == 2 and "no secret" not in output

"""Training with unmodified frameworks, each of which has to be installed."""

import json
import os
import sys
from pathlib import Path

import pytest
from support import EXAMPLES, TORCHRUN, program, run

SCRIPT = Path(__file__).with_name("train_with_framework.py")
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


def test_the_tensorflow_example():
    output = run(program("anyccl"), "run", "-n", "2", "--", sys.executable, EXAMPLES / "tensorflow_average.py")
    assert output.count("[1.0, 2.0, 5.0]") == 2


@pytest.mark.parametrize("framework", ["accelerate", "trainer", "tp_plan", "lightning"])
def test_an_unedited_script_gets_gloos_losses(framework, tmp_path):
    def train(**variables):
        run(*TORCHRUN, SCRIPT, framework, tmp_path, cwd=tmp_path, env=os.environ | OFFLINE | variables)
        return [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]

    assert "anyccl" not in SCRIPT.read_text()
    if framework == "tp_plan":
        run(sys.executable, SCRIPT, "save", tmp_path, env=os.environ | OFFLINE)
    for gloos, ours in zip(train(), train(ANYCCL_REPLACE_GLOO="1"), strict=True):
        assert (gloos["backends"], ours["backends"]) == (["gloo"], ["anyccl"])
        assert ours["calls"] >= len(ours["losses"]) == 4
        assert ours["losses"] == pytest.approx(gloos["losses"], rel=1e-4)


def test_torchft_heals_a_killed_replica():
    from torchft.coordination import LighthouseServer

    lighthouse = LighthouseServer(bind="127.0.0.1:0", min_replicas=2, heartbeat_timeout_ms=1000)
    address = f"http://127.0.0.1:{lighthouse.address().rsplit(':')[-1]}"
    variables = {"TORCHFT_LIGHTHOUSE": address, "TORCHFT_USE_OTEL": "false", "ANYCCL_INTERFACE": "lo"}
    command = "run", "-n", "2", "--restart", "1", "--", sys.executable, SCRIPT.with_name("train_with_torchft.py")
    try:
        output = run(program("anyccl"), *command, env=os.environ | OFFLINE | variables)
    finally:
        lighthouse.shutdown()
    weights = [line.split("weights")[1] for line in output.splitlines() if "] weights" in line]
    assert "starting it again" in output and len(weights) == 2 and weights[0] == weights[1], output

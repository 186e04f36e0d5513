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

"""examples/demo.py, run as a user runs it."""

import os
import re
import subprocess
import sys

from helpers.support import DEVICE, ROOT
from helpers.tiny_models import TOLERANCE


def test_demo(tmp_path):
    environment = {
        name: value for name, value in os.environ.items() if name not in ("TRITON_INTERPRET", "LOCAL_KERNELS")
    }
    result = subprocess.run(
        [sys.executable, ROOT / "examples" / "demo.py", "--tokens", "70" if DEVICE == "cuda" else "6"],
        cwd=tmp_path,
        env=environment | {"HF_HUB_OFFLINE": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    _, kimi, qwen, deepseek = result.stdout.split("\n\n")
    for layer in (0, 1):
        assert f"model.layers.{layer}.self_attn: chunk_kimi_delta_attention" in kimi
        assert f"model.layers.{layer}.linear_attn: chunk_gated_delta_rule" in qwen
        assert f"model.layers.{layer}.ffn_hc: ManifoldHyperConnection" in deepseek
    for report in (kimi, qwen, deepseek):
        # In bf16, two models that are each as far from fp32 as stock are at most twice that far apart.
        limit = 2 * float(re.search(r"stock in fp32: (\S+)", report)[1]) if DEVICE == "cuda" else TOLERANCE
        # An error of exactly zero would mean that the stock code ran twice.
        assert 0 < float(re.search(r"against stock: (\S+)", report)[1]) < limit
        assert ("speed-up" in report) == (DEVICE == "cuda")

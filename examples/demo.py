"""Build gattn, load it with `kernels`, and run it inside random-weight Kimi Linear, Qwen3.5 and DeepSeek V4 models.

On a GPU the models have their real widths, and are timed before and after. Without one, the same kernels run on tiny
models in Triton's interpreter. Nothing is downloaded.
"""

import argparse
import copy
import os
import sys
import tempfile
import tomllib
from pathlib import Path
from types import ModuleType

import torch

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT / "tools"), str(ROOT / "tests")]

TWO_LAYERS = {"num_hidden_layers": 2, "vocab_size": 1024, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
# No token has a choice of experts, since a rounding error could change it.
MODELS = {
    "kimi_linear": {"layer_types": ["linear_attention"] * 2, "mlp_layer_types": ["dense"] * 2},
    "qwen3_5_text": {"layer_types": ["linear_attention"] * 2},
    "deepseek_v4": {
        "layer_types": ["sliding_attention"] * 2,
        "mlp_layer_types": ["moe"] * 2,
        "n_routed_experts": 2,
        "num_experts_per_tok": 2,
        "experts_implementation": "eager",
    },
}
NARROW = {"hidden_size": 64, "initializer_range": 0.1}
TINY = {
    "kimi_linear": NARROW | {"intermediate_size": 64, "linear_num_heads": 2, "linear_head_dim": 16},
    "qwen3_5_text": NARROW
    | {"intermediate_size": 64, "linear_num_key_heads": 1, "linear_num_value_heads": 2}
    | {"linear_key_head_dim": 16, "linear_value_head_dim": 16},
    "deepseek_v4": NARROW
    | {"moe_intermediate_size": 64, "num_attention_heads": 8, "head_dim": 32, "q_lora_rank": 32, "o_lora_rank": 16},
}


def start_interpreter() -> None:
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this as it is imported.
    from helpers import interpreter

    interpreter.apply()


def build_and_load(out: Path) -> ModuleType:
    from kernels import get_kernel

    from build import build

    general = tomllib.loads((ROOT / "build.toml").read_text())["general"]
    repo_id = general["hub"]["repo-id"]
    os.environ["LOCAL_KERNELS"] = f"{repo_id}={build(out)}"
    print(f'Loading the local build with get_kernel("{repo_id}", version={general["version"]})')
    return get_kernel(repo_id, version=general["version"], trust_remote_code=True)


def relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    return ((actual.float() - expected.float()).norm() / expected.float().norm()).item()


@torch.no_grad()
def compare(gattn: ModuleType, name: str, on_gpu: bool, length: int) -> None:
    import transformers
    from triton.testing import do_bench

    transformers.logging.set_verbosity_error()
    device, dtype = ("cuda", torch.bfloat16) if on_gpu else ("cpu", torch.float32)
    config = transformers.AutoConfig.for_model(name, **TWO_LAYERS, **MODELS[name], **({} if on_gpu else TINY[name]))
    torch.manual_seed(0)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
        ids = torch.randint(config.vocab_size, (1, length))
    print(
        f"\n{name}: 2 layers of width {config.hidden_size}, {length} tokens, "
        f"{dtype}, on {torch.cuda.get_device_name() if on_gpu else 'the CPU, in the Triton interpreter'}"
    )

    def forward() -> torch.Tensor:
        return model(ids, use_cache=False).logits

    def milliseconds() -> float:
        return do_bench(forward, rep=500, return_mode="median")

    expected = forward()
    if on_gpu:
        stock_time = milliseconds()
        stock_error = relative_error(expected, copy.deepcopy(model).float()(ids, use_cache=False).logits)

    print("Swapped by gattn.kernelize(model):")
    for path, layers in gattn.kernelize(model).items():
        print(f"  {path}: {', '.join(layers)}")
    print(f"Relative error of the logits against stock: {relative_error(forward(), expected):.1e}")
    if on_gpu:
        print(f"For scale, stock in bf16 against stock in fp32: {stock_error:.1e}")
        time = milliseconds()
        print(f"Forward pass: stock {stock_time:.1f} ms, gattn {time:.1f} ms, speed-up {stock_time / time:.1f}x")


def main() -> None:
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--tokens",
        type=int,
        default=4096 if on_gpu else 80,
        help="default: %(default)s. On a GPU stock Kimi Linear takes about 3 GiB for each 1,000",
    )
    length = parser.parse_args().tokens
    if length < 1:
        parser.error(f"--tokens is {length}, expected at least 1")
    if not on_gpu:
        start_interpreter()
    with tempfile.TemporaryDirectory() as out:
        gattn = build_and_load(Path(out))
        for name in MODELS:
            compare(gattn, name, on_gpu, length)


if __name__ == "__main__":
    main()

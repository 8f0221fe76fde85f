"""Build gattn, load it with `kernels`, and run it inside a random-weight Kimi Linear model. Nothing is downloaded.

On a GPU the model has Kimi Linear's real widths, and both versions are timed. Without one, the same kernels run on a
tiny model in Triton's interpreter.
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

# Dense MLPs, since a rounding error can send a token to another expert.
TWO_KDA_LAYERS = {
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention"] * 2,
    "mlp_layer_types": ["dense"] * 2,
    "vocab_size": 1024,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
TINY = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "linear_num_heads": 2,
    "linear_head_dim": 16,
    "initializer_range": 0.1,
}


def start_interpreter() -> None:
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this as it is imported.
    import interpreter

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
def compare(gattn: ModuleType, on_gpu: bool, length: int) -> None:
    import transformers
    from triton.testing import do_bench

    transformers.logging.set_verbosity_error()
    device, dtype = ("cuda", torch.bfloat16) if on_gpu else ("cpu", torch.float32)
    config = transformers.AutoConfig.for_model("kimi_linear", **TWO_KDA_LAYERS, **({} if on_gpu else TINY))
    torch.manual_seed(0)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
        ids = torch.randint(config.vocab_size, (1, length))
    print(
        f"Kimi Linear: 2 KDA layers, {config.linear_num_heads} heads of {config.linear_head_dim}, {length} tokens, "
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
        help="default: %(default)s. On a GPU the stock model takes about 3 GiB for each 1,000",
    )
    length = parser.parse_args().tokens
    if length < 1:
        parser.error(f"--tokens is {length}, expected at least 1")
    if not on_gpu:
        start_interpreter()
    with tempfile.TemporaryDirectory() as out:
        compare(build_and_load(Path(out)), on_gpu, length)


if __name__ == "__main__":
    main()

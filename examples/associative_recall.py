"""Train a `gattn.nn` layer until it recalls the value that came with each key, in sequences that it has never seen.

    pip install . && python examples/associative_recall.py --layer comba

A sequence lists keys with their values, and then the keys again in another order. On a GPU the model runs the kernels
under bf16 autocast; without one, the PyTorch reference. At the end it answers token by token, as a decoder would.
"""

import argparse

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import gattn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
KEYS = VALUES = 64 if DEVICE == "cuda" else 16
LAYERS = {"comba": gattn.nn.Comba, "gdn": gattn.nn.GatedDeltaNet, "kda": gattn.nn.KimiDeltaAttention}


class Model(nn.Module):
    """One layer. Its convolution over two tokens lets a value be stored under the key before it."""

    def __init__(self, layer: str, heads: int, head_size: int, width: int = 64) -> None:
        super().__init__()
        self.embed, self.to_values = nn.Embedding(KEYS + VALUES, width), nn.Linear(width, VALUES)
        self.layer = LAYERS[layer](width, expand_v=1, head_dim=head_size, num_heads=heads, conv_size=2)
        with torch.no_grad():
            self.layer.A_log.fill_(-2)  # by default a head may forget within a few tokens, and here every pair counts
            self.layer.k_conv1d.weight[:] = torch.tensor([1.0, 0.0])  # to start with, k comes from the token before
            self.layer.q_conv1d.weight[:] = self.layer.v_conv1d.weight[:] = torch.tensor([0.0, 1.0])

    def forward(self, tokens: Tensor) -> Tensor:
        y, _ = self.layer(self.embed(tokens))
        return self.to_values(y).float()

    def decode(self, tokens: Tensor) -> Tensor:
        state, outputs = None, []
        for token in self.embed(tokens).split(1, dim=1):
            y, state = self.layer(token, state, output_state=True)
            outputs.append(y)
        return self.to_values(torch.cat(outputs, 1)).float()


def draw(batch: int, pairs: int) -> tuple[Tensor, Tensor]:
    """Tokens [batch, 3 · pairs], and the values to answer the last third with."""
    keys = torch.rand(batch, KEYS, device=DEVICE).argsort(1)[:, :pairs]
    values = torch.randint(VALUES, (batch, pairs), device=DEVICE)
    order = torch.rand(batch, pairs, device=DEVICE).argsort(1)
    listed = torch.stack([keys, KEYS + values], 2).flatten(1)
    return torch.cat([listed, keys.gather(1, order)], 1), values.gather(1, order)


def accuracy(logits: Tensor, answers: Tensor) -> float:
    return (logits[:, -answers.shape[1] :].argmax(2) == answers).float().mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layer", choices=LAYERS, default="comba", help="default: %(default)s")
    parser.add_argument("--pairs", type=int, default=32 if DEVICE == "cuda" else 4, help="default: %(default)s")
    parser.add_argument("--steps", type=int, default=3000, help="when to give up; default: %(default)s")
    options = parser.parse_args()
    if not 1 <= options.pairs <= KEYS:
        parser.error(f"--pairs must be from 1 to {KEYS}, got {options.pairs}")
    torch.manual_seed(0)
    heads, head_size = (2, 64) if DEVICE == "cuda" else (1, 32)
    model = Model(options.layer, heads, head_size).to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    autocast = torch.autocast("cuda", torch.bfloat16, enabled=DEVICE == "cuda")
    held_out, held_out_answers = draw(256, options.pairs)

    for step in range(1, options.steps + 1):
        tokens, answers = draw(64, options.pairs)
        with autocast:
            loss = F.cross_entropy(model(tokens)[:, -options.pairs :].mT, answers)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 50 == 0:
            with torch.no_grad(), autocast:
                recalled = accuracy(model(held_out), held_out_answers)
                print(f"step {step}: loss {loss:.3f}, recall {recalled:.1%}")
                if recalled >= 0.99:
                    print(f"Solved. Token by token: {accuracy(model.decode(held_out), held_out_answers):.1%}")
                    return
    raise SystemExit(f"Not solved in {options.steps} steps")


if __name__ == "__main__":
    main()

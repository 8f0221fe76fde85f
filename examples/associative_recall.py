"""Train a small Comba model until it recalls the value that came with each key, in sequences that it has never seen.

    pip install . && python examples/associative_recall.py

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


class Model(nn.Module):
    """One Comba layer. A convolution over two tokens lets a value be stored under the key before it."""

    def __init__(self, heads: int, head_size: int, width: int = 64) -> None:
        super().__init__()
        self.heads = heads
        self.embed = nn.Embedding(KEYS + VALUES, width)
        self.to_qkv, self.to_gates = nn.Linear(width, 3 * heads * head_size, bias=False), nn.Linear(width, 2 * heads)
        taps = torch.tensor([[0.0, 1.0], [1.0, 0.0], [0.0, 1.0]])  # to start with, k comes from the token before
        self.taps = nn.Parameter(taps.repeat_interleave(heads * head_size, 0))
        self.feedback = nn.Parameter(torch.ones(heads, head_size))  # p = feedback ⊙ k
        self.to_values = nn.Sequential(nn.RMSNorm(heads * head_size), nn.Linear(heads * head_size, VALUES))

    def comba_inputs(self, tokens: Tensor) -> dict[str, Tensor]:
        x = self.embed(tokens)
        qkv, _ = gattn.causal_conv1d(self.to_qkv(x), self.taps)
        q, k, v = qkv.unflatten(2, (3, self.heads, -1)).unbind(2)
        forget, write = self.to_gates(x).float().chunk(2, dim=2)
        return {"q": q, "k": k, "v": v, "p": self.feedback * k, "g": -F.softplus(forget - 5), "beta": write.sigmoid()}

    def forward(self, tokens: Tensor) -> Tensor:
        o, _ = gattn.chunk_comba(**self.comba_inputs(tokens), use_qk_l2norm_in_kernel=True)
        return self.to_values(o.flatten(2).float())

    def decode(self, tokens: Tensor) -> Tensor:
        inputs, state, outputs = self.comba_inputs(tokens), None, []
        for t in range(tokens.shape[1]):
            token = {name: x[:, t : t + 1] for name, x in inputs.items()}
            options = {"initial_state": state, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
            o, state = gattn.fused_recurrent_comba(**token, **options)
            outputs.append(o)
        return self.to_values(torch.cat(outputs, 1).flatten(2).float())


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
    parser.add_argument("--pairs", type=int, default=32 if DEVICE == "cuda" else 4, help="default: %(default)s")
    parser.add_argument("--steps", type=int, default=3000, help="when to give up; default: %(default)s")
    options = parser.parse_args()
    if not 1 <= options.pairs <= KEYS:
        parser.error(f"--pairs must be from 1 to {KEYS}, got {options.pairs}")
    torch.manual_seed(0)
    model = (Model(heads=2, head_size=64) if DEVICE == "cuda" else Model(heads=1, head_size=32)).to(DEVICE)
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

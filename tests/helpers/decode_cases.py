"""Cases and fp64 oracles for the ops that only the layers' decode steps call."""

import torch

from helpers.cases import sampler
from helpers.support import DEVICE, gattn

dsa = gattn.ops.dsa


def absorb_case(Q=3, H=2, widths=(16, 8, 24), rank=40, fp8=False, block=(128, 128), lora=0, dtype=torch.bfloat16):
    randn, (nope, rope, value) = sampler(0), widths
    rows = H * (nope + value)
    up = dsa.absorb.Factored(randn(rows, rank).to(torch.float8_e4m3fn if fp8 else dtype))
    if fp8:
        up = dsa.absorb.Factored(up.weight, randn(-(-rows // block[0]), -(-rank // block[1])).exp(), *block)
    if lora:
        up = up._replace(lora_a=randn(lora, rank), lora_b=randn(rows, lora), lora_scale=lora**-0.5)
    return {"q": randn(Q, H, nope + rope).to(dtype), "out": randn(Q, H, rank).to(dtype), "up": up, "nope": nope}


def absorbed(case):
    op, others = dsa.absorb.absorb_op, (case["up"], case["nope"])
    return {"q": op(case["q"], *others, True), "out": op(case["out"], *others, False)}


def exactly_absorbed(q, out, up, nope):
    matrix = up.weight.double()
    if up.scales is not None:
        matrix *= up.scales.double().kron(matrix.new_ones(up.block_rows, up.block_columns))[
            : len(matrix), : out.shape[2]
        ]
    if up.lora_a is not None:
        matrix += up.lora_scale * up.lora_b.double() @ up.lora_a.double()
    keys, values = matrix.view(q.shape[1], -1, out.shape[2]).tensor_split([nope], 1)
    latent = (q[..., :nope, None].double() * keys).sum(2)
    return {"q": torch.cat([latent, q[..., nope:].double()], 2), "out": (out[:, :, None].double() * values).sum(3)}


def compress_case(rate, overlap, D, dtype=torch.bfloat16):
    """The rows' tokens: the very first, the last of the first group and of the third, one inside it, and padding."""
    randn, G = sampler(0), 1 + overlap
    counts = torch.tensor(
        [[0, 1], [rate - 1, rate], [3 * rate - 1, 3 * rate], [2 * rate + 1, 2 * rate + 2], [rate] * 2]
    )
    filled = torch.arange(G * rate) < overlap * rate + counts[:, :1] % rate
    tail = randn(5, G * rate, 2 * G * D) * filled[..., None].to(DEVICE)
    values, gates = randn(2, 5, 1, G * D).to(dtype)
    return dsa.compress.Step(values, gates, randn(rate, G * D), tail.to(dtype), counts.flatten().int().to(DEVICE))


def experts_case(tokens=3, E=6, D=40, inner=10, top_k=2, normalize=True, dtype=torch.bfloat16):
    randn = sampler(0)
    x, shared = randn(2, tokens, 1, D).to(dtype)
    gate_up, down = (randn(E, 2 * inner, D) * D**-0.5).to(dtype), (randn(E, D, inner) * inner**-0.5).to(dtype)
    router = randn(E, D) * D**-0.5, 0.1 * randn(E)
    return gattn.ops.experts.step.ExpertsStep(x, 0.1 * shared, *router, gate_up, down, top_k, normalize, 2.5)


def exact_experts(step):
    """Every expert takes every token, and a dense gate keeps the chosen ones."""
    x, shared, router, bias, gate_up, down = (each.double() for each in step[:6])
    scores = (x @ router.T).sigmoid()
    gates = scores * (scores + bias >= (scores + bias).topk(step.top_k).values[..., -1:])
    gates = step.scale * gates / (gates.sum(-1, keepdim=True) if step.normalize else 1)
    gate, up = torch.einsum("btd,eid->btei", x, gate_up).chunk(2, 3)
    return shared + torch.einsum("bte,btei,edi->btd", gates, gate * gate.sigmoid() * up, down)

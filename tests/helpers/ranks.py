"""Run the ops under context parallelism in real processes, over gloo on loopback, and save what each rank got.

    cd tests && python -m helpers.ranks RANKS FOLDER

With a GPU, all ranks keep their tensors on it.
"""

import contextlib
import importlib
import os
import random
import sys
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from helpers import oracle
from helpers.cases import (
    conv_case,
    exact_in_every_type,
    guarded_results,
    on_cpu,
    remembering,
    sampler,
    with_tokens,
)
from helpers.delta_calls import GDN_FUSED
from helpers.delta_rules import RULES
from helpers.promises import BACKEND
from helpers.support import DEVICE, gattn

SIZES = {"heads": 1, "K": 128, "V": 128} if DEVICE == "cuda" else {"heads": 1, "K": 64, "V": 24}
OPS = {
    **{name: (rule.chunk, rule.oracle, rule.case) for name, rule in RULES.items()},
    "conv": (gattn.causal_conv1d, oracle.conv, conv_case),
}


@contextlib.contextmanager
def pretending(rank, count):
    """A group whose other ranks all send what this one does."""
    dist.init_process_group("fake", rank=rank, world_size=count, store=FakeStore())
    try:
        yield
    finally:
        dist.destroy_process_group()


def own_runs(x, rank, ranks, layout):
    """A rank's shard of x [B, T, ...]."""
    if layout == "contiguous":
        return x.tensor_split(ranks, 1)[rank]
    runs = x.tensor_split(2 * ranks, 1)
    return torch.cat([runs[rank], runs[-1 - rank]], 1)


class Scenario(NamedTuple):
    op: str
    lengths: list[int]
    options: dict = {}
    reference: bool = False  # on CPU tensors, without the interpreter
    compiled: bool = False
    interleaved: bool = False  # the even ranks form one group, and the odd ranks another
    layout: str = "contiguous"

    def tokens_of(self, rank, ranks):
        return own_runs(torch.arange(sum(self.lengths))[None], rank, ranks, self.layout)[0]

    def case(self):
        make = OPS[self.op][2]
        if self.op == "conv":
            case = make(lengths=self.lengths, **self.options)
        else:
            sizes = {"heads": 1, "K": 16, "V": 24} if self.reference else SIZES
            case = make(lengths=self.lengths, **sizes | self.options)
            if sum(self.lengths) and not case.get("use_gate_in_kernel"):  # raw inputs are not to be scaled
                case = remembering(case)
        return on_cpu(case) if self.reference else case


def scenarios(ranks):
    """Most shards have 10 tokens."""
    # Documents that cross one edge or two, that end at one, that lie inside a shard, and that are empty.
    mixed = {2: [3, 0, 12, 5, 0], 4: [0, 4, 22, 1, 3, 0, 10, 0]}[ranks]
    no_states = {"initial_state": None, "output_final_state": False}
    found = {
        "kda, one document": Scenario("kda", [10 * ranks]),
        "comba, mixed documents": Scenario("comba", mixed, {"state_v_first": True}),
        "gdn, mixed documents": Scenario("gdn", mixed, {"group": 2}),
        "conv, mixed documents": Scenario("conv", mixed),
        "conv, one token a rank": Scenario("conv", [ranks], {"W": 5}),
        "conv, no states": Scenario("conv", mixed, no_states),
        "no tokens": Scenario("comba", [0, 0]),
        "conv, no tokens": Scenario("conv", [0, 0]),
        "kda, zigzag, one document": Scenario("kda", [10 * ranks], no_states, layout="zigzag"),
        "gdn, zigzag": Scenario("gdn", mixed, {"group": 2}, layout="zigzag"),
        "conv, zigzag": Scenario("conv", mixed, layout="zigzag"),
        "conv, zigzag, one token a run": Scenario("conv", [2 * ranks], {"W": 5}, layout="zigzag"),
        "zigzag, no tokens": Scenario("comba", [0, 0], layout="zigzag"),
    }
    if ranks == 2 or DEVICE == "cuda":
        length = 2100 if DEVICE == "cuda" else 130
        found |= {
            "kda, grouped values": Scenario("kda", mixed, {"group": 2, "K": 20, "dtype": torch.float32}),
            "comba, no document crosses": Scenario("comba", [10] * ranks, no_states),
            "comba, shards that are segmented": Scenario("comba", [7, length * ranks - 9, 2]),
            "gdn, fused gate": Scenario("gdn", [7, 13 * ranks - 7], GDN_FUSED),
            "gdn, fused gate, the reference": Scenario("gdn", mixed, GDN_FUSED, reference=True),
            "comba, compiled": Scenario("comba", [10 * ranks], compiled=True),
            "conv, compiled": Scenario("conv", mixed, compiled=True),
            "comba, zigzag, compiled": Scenario("comba", [3, 10 * ranks - 3], compiled=True, layout="zigzag"),
            "comba, zigzag, segmented": Scenario("comba", [7, 2 * length * ranks - 9, 2], layout="zigzag"),
        }
    if ranks == 4:
        found["two groups"] = Scenario("comba", [3, 17], reference=DEVICE == "cpu", interleaved=True)
    for seed in range(32):
        pick, layout = random.Random(seed), "contiguous" if seed < 16 else "zigzag"
        total = ranks * (1 + seed // 16) * pick.choice([1, 2, 3, 8])
        bounds = [0, *sorted(pick.choices(range(total + 1), k=pick.randrange(5))), total]
        lengths, op = [end - start for start, end in zip(bounds, bounds[1:], strict=False)], list(OPS)[seed % len(OPS)]
        options = {"W": pick.randrange(1, 8)} if op == "conv" else {"group": 2, "state_v_first": pick.random() < 0.5}
        found[f"the reference, random {seed}"] = Scenario(op, lengths, options, reference=True, layout=layout)
    return found


def upstream_gradients(case):
    """For the whole batch."""
    randn, shapes = sampler(99), {"out": case["x" if "x" in case else "v"].shape}
    if case["output_final_state"]:
        shapes["state"] = case["initial_state"].shape
    return {name: exact_in_every_type(randn(*shape)) for name, shape in shapes.items()}


def run_scenario(scenario, group):
    case, op = scenario.case(), OPS[scenario.op][0]
    context = gattn.build_cp_context(case.pop("cu_seqlens"), group, layout=scenario.layout)
    own = scenario.tokens_of(dist.get_rank(group), dist.get_world_size(group))
    upstream = upstream_gradients(case)
    upstream["out"] = upstream["out"][:, own]
    if scenario.compiled:
        op = torch.compile(op, fullgraph=True, backend=BACKEND)
    with (
        mock.patch.object(gattn.ops.utils.launch, "INTERPRETED", DEVICE == "cpu" and not scenario.reference),
        mock.patch.object(gattn.ops.common.segments, "MIN_SEGMENT_CHUNKS", 16 if DEVICE == "cuda" else 1),
        mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as gathers,
    ):
        found = guarded_results(op, with_tokens(case, lambda x: x[:, own]) | {"cp_context": context}, True, upstream)
    return found, [call.args[1].nbytes for call in gathers.call_args_list]


def run_rank(rank, ranks, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/store", timedelta(minutes=10), ranks, rank)
    interleaved, _ = dist.new_subgroups_by_enumeration([list(range(first, ranks, 2)) for first in range(2)])
    found = {
        name: run_scenario(each, interleaved if each.interleaved else None) for name, each in scenarios(ranks).items()
    }
    torch.save(found, folder / f"{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    ranks, start = int(sys.argv[1]), "spawn" if DEVICE == "cuda" else "fork"  # a fork saves the imports
    importlib.import_module("torch._inductor.config")  # each rank would take seconds to, at its first call
    torch.multiprocessing.start_processes(run_rank, (ranks, Path(sys.argv[2])), ranks, start_method=start)

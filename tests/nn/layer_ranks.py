"""Run the layers under context parallelism in two processes, over gloo on loopback, and save what each rank got.

    PYTHONPATH=tests python tests/nn/layer_ranks.py FOLDER

With a GPU, both ranks keep their tensors on it. Without one they run the reference.
"""

import os
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from layer_cases import KINDS, layer_results, new_inputs, new_layer, upstream_gradients

from helpers.cases import boundaries
from helpers.support import DEVICE, gattn

RANKS, LENGTHS = 2, [3, 0, 12, 5]  # the third document crosses the shards' edge
LAYERS = [*((kind, {}) for kind in KINDS), ("GatedDeltaNet", {"use_short_conv": False})]


def whole_batch(kind, options):
    layer = new_layer(kind, **options)
    return layer, *new_inputs(layer, 1, sum(LENGTHS), len(LENGTHS))


def run_shard(kind, options):
    layer, x, state = whole_batch(kind, options)
    dy, *d_state = upstream_gradients(x, state)
    x, dy = (each.chunk(RANKS, 1)[dist.get_rank()] for each in (x, dy))
    context = gattn.build_cp_context(boundaries(LENGTHS), None)
    with torch.no_grad():  # the shard is as short as a decode step, whose kernels know nothing of other ranks
        inferred, _ = layer(x, state, cp_context=context)
    return layer_results(layer, x, state, [dy, *d_state], cp_context=context) | {"inferred": inferred}


def run_rank(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    gattn.ops.utils.launch.INTERPRETED = False
    dist.init_process_group("gloo", f"file://{folder}/store", timedelta(minutes=10), RANKS, rank)
    torch.save([run_shard(*each) for each in LAYERS], folder / f"{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    start = "spawn" if DEVICE == "cuda" else "fork"  # a fork saves the imports
    torch.multiprocessing.start_processes(run_rank, (Path(sys.argv[1]),), RANKS, start_method=start)

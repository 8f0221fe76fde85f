"""Training steps of tiny models whose batch several real processes share, over loopback.

    cd tests && python -m helpers.sharded_models RANKS BACKEND FOLDER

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
import torch.nn.functional as F
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.experimental import context_parallel
from torch.distributed.tensor.experimental._attention import _cp_options

from helpers.dsa_models import SETTINGS
from helpers.packing import FORMS, MODELS, Packed, gives_losses, mixed_model, with_mask
from helpers.ranks import own_runs
from helpers.support import DEVICE, gattn

ONE_DOCUMENT = [[24]]
PADDED = [[19, -2], [-5, 16], [21]]
PACKED = [[3, 14, 1, 9]]
PACKED_ROWS = [[2, 11, -3], [7, 9]]
LONG = [[700, 324]]  # enough for MLA's expanded form
# On a GPU every model compiles its own kernels, so these stand for the rest.
ON_A_GPU = ["kimi_linear", "glm5_next", "deepseek_v32", "deepseek_v4", "qwen4_moe", "lara_mini"]


def smoothed_loss(logits, labels, vocab_size, shift_labels=None, num_items_in_batch=None, **_):
    targets = (F.pad(labels[:, 1:], (0, 1), value=-100) if shift_labels is None else shift_labels).flatten()
    total = F.cross_entropy(logits.view(-1, vocab_size), targets, reduction="sum", label_smoothing=0.1)
    return total / ((targets != -100).sum() if num_items_in_batch is None else num_items_in_batch)


class Step(NamedTuple):
    model: str
    rows: list[list[int]]
    layout: str = "zigzag"
    form: str | None = None  # of `FORMS`. Without one, each row is a document
    route: str = "shard_batch"  # or "context", built by hand, or "torch", inside its `context_parallel`
    fsdp: bool = False
    checkpointed: bool = False
    lora: bool = False
    dense: bool = False
    multimodal: bool = False
    own_loss: bool = False  # whether a `loss_function` is set after `kernelize`
    text_model_alone: bool = False  # whether that is all that `kernelize` is given

    def batch(self):
        packed = Packed(self.rows)
        labels = packed.ids.masked_fill(~packed.real | (packed.positions == 0), -100)
        labels[0, 1:5] = -100  # a prompt, so that the ranks have different numbers of labels
        return {"input_ids": packed.ids, "labels": labels} | (FORMS[self.form] if self.form else with_mask)(packed)

    def new_model(self):
        # On a GPU the indexers keep every key, since rounding could swap two that nearly tie.
        options = {"index_topk": 64} if DEVICE == "cuda" and self.model in SETTINGS else {}
        model = mixed_model(self.model, **options, multimodal=self.multimodal).train()
        gattn.kernelize(model.get_decoder() if self.text_model_alone else model)
        if self.own_loss:
            model.loss_function = smoothed_loss
        if self.checkpointed:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        if self.lora:
            from peft import LoraConfig, get_peft_model

            linear = [name for name, x in model.named_modules() if type(x) is torch.nn.Linear and "attn" in name]
            torch.manual_seed(3)
            model = get_peft_model(model, LoraConfig(r=2, target_modules=linear, init_lora_weights=False))
        return model

    def loss(self, model, batch):
        """The model's, and then the indexers'."""
        with (
            gattn.indexer_losses(model, dense=self.dense) if gives_losses(model) else contextlib.nullcontext([]) as rest
        ):
            return torch.stack([model(**batch).loss, *rest])

    def alone(self):
        model = self.new_model()
        losses = self.loss(model, self.batch() | {"use_cache": False})
        losses.sum().backward()
        return losses.detach(), {name: x.grad for name, x in model.named_parameters() if x.grad is not None}

    def shared(self, mesh):
        """The same two results, from all ranks."""
        model, batch, ranks = self.new_model(), self.batch(), mesh.size()
        for unit in (*model.get_decoder().layers, model) if self.fsdp else ():
            fully_shard(unit, mesh=mesh)
        with self.shard(model, batch, mesh) as shard:
            losses = self.loss(model, shard) / (ranks if self.route == "torch" else 1)
            (losses.sum() * (ranks if self.fsdp else 1)).backward()  # FSDP averages the gradients
        found = {name: x.grad for name, x in model.named_parameters() if x.grad is not None}
        return summed(losses.detach()), {name: joined(x) if self.fsdp else summed(x) for name, x in found.items()}

    @contextlib.contextmanager
    def shard(self, model, batch, mesh):
        if self.route == "shard_batch":
            yield gattn.shard_batch(batch, mesh.get_group(), layout=self.layout)
        elif self.route == "context":
            context = gattn.build_cp_context(batch.pop("cu_seq_lens_q"), mesh.get_group(), layout=self.layout)
            yield {name: own_runs(x, mesh.get_rank(), mesh.size(), self.layout) for name, x in batch.items()} | {
                "cp_context": context
            }
        else:
            from accelerate.big_modeling import _attach_context_parallel_hooks

            _attach_context_parallel_hooks(model)
            buffers = [x for name, x in batch.items() if name not in ("cu_seq_lens_q", "seq_idx")]
            with sharded_by_torch(mesh, buffers, self.layout):
                yield batch


@contextlib.contextmanager
def sharded_by_torch(mesh, buffers, layout):
    with (
        mock.patch.object(_cp_options, "enable_load_balance", layout == "zigzag"),
        context_parallel(mesh, buffers=buffers, buffer_seq_dims=[1] * len(buffers)),
    ):
        yield


def summed(x):
    dist.all_reduce(x)
    return x


def joined(sharded):
    """A gradient that FSDP has sharded."""
    pieces = [None] * dist.get_world_size()
    dist.all_gather_object(pieces, sharded.to_local().cpu())
    return torch.cat(pieces)


def random_rows(pick):
    """Documents, some with padding after them, in one or two rows."""
    length, rows = pick.randrange(9, 40), []
    for _ in range(pick.choice([1, 1, 2])):
        cuts = [0, *sorted(pick.sample(range(7, length), pick.randrange(1, 3))), length]
        lengths = [end - start for start, end in zip(cuts, cuts[1:], strict=False)]
        rows.append([*lengths[:-1], lengths[-1] * pick.choice([1, 1, -1])])
    return rows


def steps(ranks):
    found = []
    for name in ON_A_GPU if DEVICE == "cuda" else MODELS:
        pick = random.Random(f"{name} {ranks}")
        found += [
            Step(name, PACKED, form="positions", fsdp=True, checkpointed=True, lora=ranks == 4),
            Step(name, PADDED, "contiguous" if ranks == 2 else "zigzag"),
            Step(name, PACKED_ROWS, form="positions" if ranks == 2 else "cu_seq_lens_q", route="torch", fsdp=True),
            Step(name, random_rows(pick), pick.choice(["contiguous", "zigzag"]), pick.choice(list(FORMS))),
        ]
        if name in SETTINGS:
            found.append(Step(name, PACKED if ranks == 2 else ONE_DOCUMENT, form="cu_seqlens", dense=True))
    found += [
        Step("kimi_linear", [[10, 14]], "zigzag" if ranks == 2 else "contiguous", "cu_seq_lens_q", route="context"),
        Step("kimi_linear", [[5 * ranks]], "contiguous", route="torch"),
        Step("lara_mini", [[7]]),  # the window and the convolution reach over several runs
        Step("deepseek_v4", [[8]]),
    ]
    if DEVICE == "cpu":
        found += [
            Step("deepseek_v32", [[300, 212], [512]], form="positions", dense=True),
            Step("qwen3_5", PADDED, multimodal=True, checkpointed=True),
            Step("kimi_linear", PACKED_ROWS, form="positions", route="torch", own_loss=True),
            Step("kimi_linear", [[10, 14]], form="cu_seq_lens_q", route="context", own_loss=True, lora=True),
            Step("kimi_linear", [[10, 14]], form="cu_seq_lens_q", route="context", text_model_alone=True),
            Step("qwen3_5", [[10, 14]], form="cu_seq_lens_q", route="context", multimodal=True, text_model_alone=True),
            Step("deepseek_v32", LONG, form="positions"),
            Step("deepseek_v32", LONG, form="positions", dense=True),
            Step("glm5_next", LONG, form="positions", dense=True),
        ]
    return found


def refusals(mesh):
    """What each rank raises if rank 1 alone is called otherwise."""
    step, is_odd, group = Step("kimi_linear", ONE_DOCUMENT), mesh.get_rank() == 1, mesh.get_group()
    model, ids, messages = step.new_model(), step.batch()["input_ids"], {}
    whole = {"input_ids": ids[:, :23]}
    others = {
        "a shorter batch": {"input_ids": ids[:, :15]},
        "a batch that pads to the same length": {"input_ids": ids[:, :22] if mesh.size() == 4 else ids[:, :21]},
        "other tokens": {"input_ids": ids[:, 1:]},
        "other documents": whole | {"seq_idx": F.pad(torch.ones_like(ids[:, :9]), (14, 0))},
    }
    for name, other in others.items():
        try:
            model(**gattn.shard_batch(other if is_odd else whole, group, layout="zigzag"))
        except ValueError as error:
            messages[name] = str(error)
    try:
        with sharded_by_torch(mesh, [uneven := ids[:, :23].clone()], "contiguous"):
            model(uneven)
    except ValueError as error:
        messages["a length that torch shards unevenly"] = str(error)
    return messages


def run_rank(rank, ranks, backend, folder):
    # NCCL refuses two ranks on one card, unless they seem to be on different hosts.
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "NCCL_HOSTID": f"rank{rank}"}
    torch.set_num_threads(1)
    if DEVICE == "cuda":
        torch.cuda.set_device(0)
    gattn.ops.utils.launch.INTERPRETED = False
    dist.init_process_group(backend, f"file://{folder}/store", timedelta(minutes=10), ranks, rank)
    mesh = DeviceMesh.from_group(dist.group.WORLD, DEVICE)  # `init_device_mesh` would take NCCL for CUDA tensors
    # Each rank first takes its part of the steps alone, which on a GPU also compiles the kernels in parallel.
    expected = {number: step.alone() for number, step in enumerate(steps(ranks)) if number % ranks == rank}
    found = [step.shared(mesh) for step in steps(ranks)]
    torch.save({"expected": expected, "found": found, "refusals": refusals(mesh)}, folder / f"{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    ranks, start = int(sys.argv[1]), "spawn" if DEVICE == "cuda" else "fork"  # a fork saves the imports
    for module in ("torch._inductor.config", "peft"):
        importlib.import_module(module)
    torch.multiprocessing.start_processes(run_rank, (ranks, sys.argv[2], Path(sys.argv[3])), ranks, start_method=start)

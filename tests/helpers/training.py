"""One optimiser step under `Trainer` with the manual's recipe for the indexers' loss, in one process or in several.

cd tests && python -m helpers.training FOLDER
"""

import os
import re
import socket
import sys
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.utils.rnn import pad_sequence
from transformers import TrainingArguments

from helpers.packing import kernelized_model
from helpers.support import ROOT, gattn
from helpers.tiny_models import tokens

LENGTHS = [5, 12, 3, 9, 14, 4, 7, 10]
RANKS, RATE = 2, 100
ONE_STEP = {
    **{"max_steps": 1, "optim": "sgd", "learning_rate": RATE, "lr_scheduler_type": "constant", "max_grad_norm": 0},
    **{"save_strategy": "no", "report_to": [], "disable_tqdm": True, "dataloader_pin_memory": False},
}


def recipe(base="from transformers import Trainer"):
    """The class that the manual's very text defines. `base` takes the place of its import."""
    page = (ROOT / "docs" / "dsa-models.md").read_text()
    code, names = re.search(r"### With `Trainer`.*?```python\n(.*?)```", page, re.DOTALL)[1], {"gattn": gattn}
    exec(code.replace("from transformers import Trainer", base), names)
    return names["IndexerTrainer"]


def documents():
    """The first tokens of each are a prompt, with no labels."""
    found = tokens(1, sum(LENGTHS), "cpu")[0].split(LENGTHS)
    prompts = [len(ids) // 3 + 1 for ids in found]
    return [
        {"input_ids": ids.tolist(), "labels": [-100] * prompt + ids[prompt:].tolist()}
        for ids, prompt in zip(found, prompts, strict=True)
    ]


def padded(examples):
    ids, labels = (
        pad_sequence([torch.tensor(example[name]) for example in examples], batch_first=True, padding_value=value)
        for name, value in (("input_ids", 0), ("labels", -100))
    )
    return {"input_ids": ids, "labels": labels, "attention_mask": (ids > 0).long()}


def weights(model):
    return {name: getattr(x, "full_tensor", x.clone)().detach() for name, x in model.named_parameters()}


def gradients_of_step(model, train):
    """From the change in the weights."""
    before = weights(model)
    train()
    steps = {name: (before[name] - x) / RATE for name, x in weights(model).items() if "rotary_emb" not in name}
    return {name: x for name, x in steps.items() if x.any()}


def trainer_step(folder, batch_size, accumulated, name="deepseek_v32", **options):
    model = kernelized_model(name, device="cpu")
    sizes = {"per_device_train_batch_size": batch_size, "gradient_accumulation_steps": accumulated}
    arguments = TrainingArguments(folder, use_cpu=True, **ONE_STEP, **sizes, **options)
    return gradients_of_step(model, recipe()(model, arguments, padded, documents()).train)


def sharded_step(folder, batch_size, accumulated):
    """accelerate never chooses FSDP2 for CPU processes, so here `Trainer` is kept from wrapping the sharded model."""
    model, mesh = kernelized_model("deepseek_v32", device="cpu"), init_device_mesh("cpu", (RANKS,))
    for unit in (*model.model.layers, model):
        fully_shard(unit, mesh=mesh)
    sizes = {"per_device_train_batch_size": batch_size, "gradient_accumulation_steps": accumulated}
    trainer = recipe()(model, TrainingArguments(folder, use_cpu=True, **ONE_STEP, **sizes), padded, documents())
    with mock.patch.object(trainer.accelerator, "prepare_model", lambda model, **_: model):
        return gradients_of_step(model, trainer.train)


def run_rank(rank, port, folder):
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(RANKS), "LOCAL_WORLD_SIZE": str(RANKS)}
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": "lo"}
    gattn.ops.utils.launch.INTERPRETED = False
    found = {"DDP": trainer_step(folder, 2, 2, ddp_backend="gloo"), "FSDP2": sharded_step(folder, 2, 2)}
    torch.save(found, folder / f"{rank}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torch.multiprocessing.start_processes(run_rank, (port, Path(sys.argv[1])), RANKS, start_method="fork")

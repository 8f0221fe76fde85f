"""Fine-tune the text model of any checkpoint that `gattn.kernelize` supports, with `Trainer` or TRL's `SFTTrainer`.

    pip install ".[finetune]"
    python examples/finetune.py CHECKPOINT data.jsonl --packing --lora --output_dir tuned --learning_rate 2e-4

Flags that are not listed below go to `TrainingArguments`, or with --trl to `SFTConfig`. For several GPUs, use torchrun.
There --cp_size splits each sequence over that many of them, with FSDP2.
"""

import argparse
import json
import os
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate import ParallelismConfig
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase, TrainingArguments

import gattn

Document = dict[str, list[int]]


def parse_flags() -> tuple[argparse.Namespace, TrainingArguments]:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("checkpoint", help="a name on the Hub, or a folder")
    parser.add_argument("data", help="a .txt or .jsonl file with a document on each line, or a dataset's name")
    parser.add_argument("--column", default="text", help="of a .jsonl file or a dataset; default: %(default)s")
    parser.add_argument("--max_length", type=int, default=2048, help="documents are cut to it; default: %(default)s")
    parser.add_argument("--packing", action="store_true", help="lay the documents end to end, with no padding")
    parser.add_argument("--lora", action="store_true", help="train and save only an adapter")
    parser.add_argument("--lora_rank", type=int, default=16, help="default: %(default)s")
    parser.add_argument("--trl", action="store_true", help="use SFTTrainer")
    parser.add_argument("--cp_size", type=int, default=1, help="GPUs that share each batch; default: %(default)s")
    options, others = parser.parse_known_args()
    if options.max_length < 2:
        parser.error(f"--max_length must be at least 2, got {options.max_length}")

    if options.cp_size < 1 or int(os.environ.get("WORLD_SIZE", 1)) % options.cp_size:
        parser.error(f"--cp_size must divide the number of processes that torchrun starts, got {options.cp_size}")
    if options.cp_size > 1 and options.trl:
        parser.error("--cp_size takes no --trl: SFTTrainer computes its own loss, which may differ between ranks")
    if options.cp_size > 1 and not torch.cuda.is_available():
        parser.error("--cp_size needs GPUs: accelerate has no context parallelism on a CPU")
    options.multiple = 2 * options.cp_size if options.cp_size > 1 else None  # of a row's length

    if options.trl:
        from trl import SFTConfig

        trainers_parser = transformers.HfArgumentParser(SFTConfig)
        trainers_parser.set_defaults(packing=options.packing, max_length=options.max_length)
    else:
        trainers_parser = transformers.HfArgumentParser(TrainingArguments)
    trainers_parser.set_defaults(bf16=torch.cuda.is_available(), use_cpu=not torch.cuda.is_available())
    if options.cp_size > 1:
        groups = int(os.environ["WORLD_SIZE"]) // options.cp_size  # each takes batches of its own
        parallelism = ParallelismConfig(cp_size=options.cp_size, dp_shard_size=groups)
        trainers_parser.set_defaults(fsdp=True, parallelism_config=parallelism)
    (arguments,) = trainers_parser.parse_args_into_dataclasses(others)
    if arguments.n_gpu > 1:  # `Trainer` would use nn.DataParallel, which can't split a packed row
        parser.error(f"{arguments.n_gpu} GPUs are visible: start it with torchrun, or set CUDA_VISIBLE_DEVICES to one")
    return options, arguments


def read_texts(data: str, column: str) -> list[str]:
    if data.endswith((".txt", ".jsonl")):
        lines = [line for line in Path(data).read_text(encoding="utf-8").split("\n") if line.strip()]
        return lines if data.endswith(".txt") else [json.loads(line)[column] for line in lines]
    from datasets import load_dataset

    return list(load_dataset(data, split="train")[column])


def tokenize(texts: list[str], tokenizer: PreTrainedTokenizerBase, max_length: int) -> list[Document]:
    """Each ends in the end token, unless it is cut. Nothing predicts its first token, so that has no label."""
    documents = []
    for text in texts:
        ids, end = tokenizer(text)["input_ids"], [tokenizer.eos_token_id]
        ids = (ids if ids[-1:] == end else ids + end)[:max_length]
        if len(ids) > 1:
            documents.append({"input_ids": ids, "labels": [-100, *ids[1:]]})
    return documents


def pack(multiple: int | None, documents: list[Document]) -> dict[str, Any]:
    """One row. Any tokens that make its length a `multiple` lie past the offsets, and so are padding."""
    batch = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)(documents)
    added = -batch["input_ids"].shape[1] % (multiple or 1)
    for name, padding in (("input_ids", 0), ("position_ids", 0), ("labels", -100)):
        batch[name] = nn.functional.pad(batch[name], (0, added), value=padding)
    return batch


def load_model(checkpoint: str, dtype: torch.dtype | str) -> PreTrainedModel:
    """A multimodal checkpoint is loaded whole, so that what is saved has its keys. Its towers are frozen."""
    config = transformers.AutoConfig.from_pretrained(checkpoint, trust_remote_code=False)
    is_multimodal = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    loader = transformers.AutoModelForImageTextToText if is_multimodal else transformers.AutoModelForCausalLM
    # Without `use_kernels=False`, transformers would fetch other kernels for the same layers from the Hub.
    model = loader.from_pretrained(checkpoint, dtype=dtype, use_kernels=False, trust_remote_code=False)
    text_parameters = {*model.get_decoder().parameters(), *model.get_output_embeddings().parameters()}
    for parameter in set(model.parameters()) - text_parameters:
        parameter.requires_grad_(False)
    return model


def with_lora(model: PreTrainedModel, rank: int) -> nn.Module:
    """On the text model's linear layers. DeepSeek V4's `o_a_proj` is block-diagonal, which PEFT can't adapt."""
    from peft import LoraConfig, get_peft_model

    linear = {
        each for each in model.get_decoder().modules() if isinstance(each, nn.Linear) and each.weight.requires_grad
    }
    targets = [name for name, module in model.named_modules() if module in linear and not name.endswith(".o_a_proj")]
    config = LoraConfig(task_type="CAUSAL_LM", r=rank, lora_alpha=2 * rank, target_modules=targets)
    adapted = get_peft_model(model, config)
    # PEFT has shortened the paths to names such as "up_proj". On loading, it would take those for routed experts' too.
    adapted.active_peft_config.target_modules = set(targets)
    return adapted


def with_indexer_losses(base: type[transformers.Trainer]) -> type[transformers.Trainer]:
    """The language model's loss gives DSA's indexers no gradient. Their own loss keeps them in step with it."""

    class IndexerTrainer(base):
        def compute_loss(
            self, model: nn.Module, inputs: Any, return_outputs: bool = False, num_items_in_batch: Tensor | None = None
        ) -> Any:
            if return_outputs:  # evaluation reports the language model's loss alone
                return super().compute_loss(model, inputs, True, num_items_in_batch)
            with gattn.indexer_losses(model, num_items_in_batch=num_items_in_batch) as losses:
                loss = super().compute_loss(model, inputs, False, num_items_in_batch)
            # Where the count is of every rank's labels, `loss` is already scaled up for the mean over the ranks.
            counts_all_ranks = num_items_in_batch is not None and self.args.average_tokens_across_devices
            return loss + sum(losses) * (self.accelerator.num_processes if counts_all_ranks else 1)

    return IndexerTrainer


def main() -> None:
    options, arguments = parse_flags()
    transformers.set_seed(arguments.seed)  # before the adapter is drawn
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.checkpoint, padding_side="right")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    documents = tokenize(read_texts(options.data, options.column), tokenizer, options.max_length)
    if not documents:
        raise SystemExit(f"{options.data} has no tokens to predict")

    # Weights that train are fp32, as an adapter's are: 16 bits would round small updates away.
    model = load_model(options.checkpoint, "auto" if options.lora else torch.float32)
    swapped = gattn.kernelize(model)
    layers = {name for names in swapped.values() for name in names}
    for path, module in model.named_modules():
        if path.endswith(".indexer") and path not in swapped:  # it gets no gradient, and DDP would wait for one
            module.requires_grad_(False)
    print(f"gattn's layers: {', '.join(sorted(layers))}")
    if options.lora:
        model = with_lora(model, options.lora_rank)

    if options.trl:
        from datasets import Dataset
        from trl import SFTTrainer

        trainer_class, dataset, collator = SFTTrainer, Dataset.from_list(documents), None
    else:
        packed = partial(pack, options.multiple)
        padded = transformers.DataCollatorForSeq2Seq(tokenizer, pad_to_multiple_of=options.multiple)
        trainer_class, dataset, collator = transformers.Trainer, documents, packed if options.packing else padded
    if any(name.endswith("Indexer") for name in layers):
        trainer_class = with_indexer_losses(trainer_class)
        if options.trl:  # it passes off a packed row's padding as a document, which the indexers would train on
            arguments.pad_to_multiple_of = None
    trainer = trainer_class(model, arguments, collator, dataset, processing_class=tokenizer)
    trainer.train(arguments.resume_from_checkpoint)
    trainer.save_model()
    trainer.save_state()


if __name__ == "__main__":
    main()

"""The examples that import an installed gattn, run as a user runs them. With no GPU they get the reference."""

import json
import os
import re
import runpy
import socket
import string
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from peft import PeftModel, get_peft_model_state_dict
from safetensors.torch import load_file
from tokenizers import Tokenizer, models
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedTokenizerFast

from helpers.isolated import run
from helpers.packing import MODELS as KDA_AND_DSA_MODELS
from helpers.packing import mixed_model
from helpers.support import DEVICE, ROOT, gattn
from helpers.tiny_models import GDN_MODELS, GDN_MULTIMODAL, TOLERANCE, VISION, error, tiny_model, tokens

# A token for each letter. For a Qwen model, transformers reads any tokenizer as byte-level BPE.
WORDS, END = ["_", "<|endoftext|>", *string.ascii_letters], 1
DOCUMENTS = [ids.tolist() for ids in (tokens(1, 30, "cpu")[0] % 52 + 2).split([4, 11, 2, 13])]
TEXTS = ["".join(WORDS[token] for token in ids) for ids in DOCUMENTS]
# Every step takes all the documents.
USUAL = "--per_device_train_batch_size 4 --bf16 false --logging_steps 1 --save_strategy no --disable_tqdm true"
CHOSEN = ["qwen3_5", "kimi_linear", "deepseek_v32", "deepseek_v4"]
EVERY_MODEL = [
    pytest.param(name, marks=() if name in CHOSEN else pytest.mark.thorough)
    for name in dict.fromkeys([*GDN_MODELS, *KDA_AND_DSA_MODELS])
]


@pytest.fixture
def run_python(tmp_path):
    (tmp_path / "gattn").symlink_to(Path(gattn.__file__).parent)
    import_path = os.pathsep.join([str(tmp_path), *filter(None, [os.environ.get("PYTHONPATH")])])
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": import_path, "GLOO_SOCKET_IFNAME": "lo"}
    return lambda *arguments, **variables: run(sys.executable, *arguments, cwd=tmp_path, env=environment | variables)


@pytest.mark.parametrize(
    "flags", [[], *(pytest.param(["--layer", name], marks=pytest.mark.thorough) for name in ("gdn", "kda"))], ids=str
)
def test_a_layer_solves_associative_recall(flags, run_python):
    printed = run_python(ROOT / "examples" / "associative_recall.py", *flags)
    assert float(re.search(r"Solved. Token by token: (\S+)%", printed)[1]) >= 98.5


def test_the_dense_warm_up_makes_sparse_attention_work(run_python):
    printed = run_python(ROOT / "examples" / "dsa_stages.py")
    stages = re.findall(r"dense loss (\S+), top-2 loss (\S+), indexer's KL (\S+)", printed)
    (dense, untrained, kl), (frozen, warmed_up, warm_kl), (_, trained, _) = (map(float, each) for each in stages)
    assert frozen == dense < 0.2 and warm_kl < kl / 4
    assert untrained > 1 and warmed_up < untrained / 4 and trained < 0.2


@pytest.mark.thorough
def test_context_parallel_step(run_python):
    ranks = "1" if DEVICE == "cuda" else "2"  # NCCL takes one rank for each card
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", ranks]
    printed = run_python(*launcher, ROOT / "examples" / "context_parallel.py")
    errors = re.search(r"output: (\S+), of the gradients: (\S+)", printed).groups()
    assert max(map(float, errors)) < (6e-3 if DEVICE == "cuda" else 1e-5)


@pytest.mark.thorough
def test_context_parallel_step_asks_for_torchrun(run_python):
    with pytest.raises(AssertionError, match="error: start it with torchrun"):
        run_python(ROOT / "examples" / "context_parallel.py")


def new_model(name, **settings):
    """A Qwen model is multimodal, as its checkpoints are. On a GPU rounding could flip a top-k choice."""
    if name in GDN_MODELS:
        return tiny_model(name, multimodal=name in GDN_MULTIMODAL, **settings)
    has_indexer = name not in ("kimi_linear", "bailing_hybrid")
    return mixed_model(name, **settings, **{"index_topk": 64} if has_indexer and DEVICE == "cuda" else {})


def load(name, folder):
    loader = AutoModelForImageTextToText if name in (*GDN_MULTIMODAL, *VISION) else AutoModelForCausalLM
    return loader.from_pretrained(folder, use_kernels=False).to(DEVICE)


@torch.no_grad()
def language_loss(model, documents=DOCUMENTS):
    """The stock model's mean over the predicted tokens, with each document run alone."""
    rows = [torch.tensor([*ids, END], device=DEVICE) for ids in documents]
    logits = torch.cat([model(input_ids=ids[None], use_cache=False).logits[0, :-1] for ids in rows])
    return F.cross_entropy(logits, torch.cat([ids[1:] for ids in rows])).item()


@pytest.fixture
def finetune(tmp_path, monkeypatch, own_mapping, no_interpreter):
    """Runs finetune.py on a tiny model that it saves first. Returns the output's folder and each step's loss."""
    monkeypatch.setitem(sys.modules, "gattn", gattn)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS))
    words = Tokenizer(models.BPE({word: token for token, word in enumerate(WORDS)}, merges=[]))
    # As in some released checkpoints, it has no padding token and pads on the left.
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token=WORDS[END], padding_side="left")

    def run_script(name, flags, data="data.jsonl", **settings):
        if not (tmp_path / name).exists():
            new_model(name, **settings).save_pretrained(name)
            tokenizer.save_pretrained(name)
        output = tmp_path / f"output-{len(list(tmp_path.iterdir()))}"
        monkeypatch.setattr(
            sys, "argv", ["finetune.py", name, data, f"--output_dir={output}", *f"{USUAL} {flags}".split()]
        )
        runpy.run_path(str(ROOT / "examples" / "finetune.py"), run_name="__main__")
        history = json.loads((output / "trainer_state.json").read_text())["log_history"]
        return output, [entry["loss"] for entry in history if "loss" in entry]

    return run_script


def with_trl(wanted):
    if wanted:
        pytest.importorskip("trl")
    return "--trl" * wanted


@pytest.mark.parametrize("name", EVERY_MODEL)
def test_a_fine_tuned_adapter_learns_loads_and_merges(name, finetune, tmp_path):
    output, losses = finetune(name, "--packing --lora --max_steps 8 --learning_rate 1e-2")
    before = language_loss(load(name, name))
    model = PeftModel.from_pretrained(load(name, name), output)
    after = language_loss(model)
    assert losses[-1] < 0.8 * losses[0] and after < 0.8 * before
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert language_loss(load(name, tmp_path / "merged")) == pytest.approx(after, rel=TOLERANCE)

    adapter = load_file(output / "adapter_model.safetensors")
    assert not [key for key in adapter if re.search("visual|vision", key)]
    assert [key for key, x in adapter.items() if not x.any()] == []  # each B starts at zero


def test_an_adapter_beside_routed_experts_loads_as_it_was_saved(finetune):
    experts = {"n_routed_experts": 2, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}
    layers = {"mlp_layer_types": ["dense", "sparse"], "moe_intermediate_size": 16, "experts_implementation": "eager"}
    output, _ = finetune("deepseek_v32", "--lora --max_steps 1", **experts, **layers)
    loaded = get_peft_model_state_dict(PeftModel.from_pretrained(load("deepseek_v32", "deepseek_v32"), output))
    assert any(".shared_experts." in key for key in loaded) and not any(".experts." in key for key in loaded)
    assert loaded.keys() == load_file(output / "adapter_model.safetensors").keys()


@pytest.mark.parametrize("trl", [False, True], ids=["Trainer", "TRL"])
@pytest.mark.parametrize("name", EVERY_MODEL)
def test_fine_tuning_packed_gives_the_padded_loss_and_step(name, trl, finetune):
    flags = f"--max_steps 1 --optim sgd --learning_rate 100 --max_grad_norm 0 {with_trl(trl)}"
    (padded, [loss]), (packed, [packed_loss]) = finetune(name, flags), finetune(name, f"{flags} --packing")
    assert packed_loss == pytest.approx(loss, rel=TOLERANCE)
    assert error(step_of(name, padded), step_of(name, packed)) < 2 * TOLERANCE

    before, after = (load_file(f"{folder}/model.safetensors") for folder in (name, packed))
    changed = [key for key, x in before.items() if not torch.equal(x, after[key])]
    assert changed and not [key for key in changed if re.search("visual|vision", key)]
    if any(".indexer." in key for key in before) and name not in GDN_MODELS:
        assert any(".indexer." in key for key in changed) and loss > language_loss(load(name, name))
    else:
        assert loss == pytest.approx(language_loss(load(name, name)), rel=TOLERANCE)


def step_of(checkpoint, output):
    before, after = (load_file(f"{folder}/model.safetensors") for folder in (checkpoint, output))
    assert before.keys() == after.keys()
    return torch.cat([(after[key] - x).flatten() for key, x in before.items()])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "flags"),
    [("kimi_linear", ""), ("deepseek_v32", "--packing --gradient_checkpointing"), ("deepseek_v4", "--packing")],
)
def test_fine_tuning_with_context_parallelism_takes_the_same_step(name, flags, finetune, run_python, tmp_path):
    """NCCL refuses two ranks on one card, unless they seem to be on different hosts."""
    flags += " --max_steps 1 --optim sgd --learning_rate 100 --max_grad_norm 0"
    flags += " --per_device_train_batch_size 2 --gradient_accumulation_steps 2"
    (alone, [loss]), shared = finetune(name, flags), tmp_path / "shared"
    with socket.create_server(("127.0.0.1", 0)) as free:
        launcher = f"-m torch.distributed.run --nnodes 2 --master-addr 127.0.0.1 --master-port {free.getsockname()[1]}"
    script = [ROOT / "examples" / "finetune.py", name, "data.jsonl", f"--output_dir={shared}", "--cp_size=2"]

    def run_node(rank):
        arguments = [*launcher.split(), f"--node-rank={rank}", *script, *f"{USUAL} {flags}".split()]
        return run_python(*arguments, NCCL_SOCKET_IFNAME="lo", NCCL_HOSTID=f"rank{rank}")

    with ThreadPoolExecutor() as nodes:
        list(nodes.map(run_node, range(2)))
    history = json.loads((shared / "trainer_state.json").read_text())["log_history"]
    assert history[0]["loss"] == pytest.approx(loss, rel=TOLERANCE)
    assert error(step_of(name, shared), step_of(name, alone)) < 2 * TOLERANCE


@pytest.mark.parametrize("name", ["qwen3_5", "deepseek_v32"])
def test_trl_fine_tunes_the_same_adapter(name, finetune):
    flags = "--packing --lora --max_steps 3 --learning_rate 1e-2 --optim sgd"
    padding = "--pad_to_multiple_of 1024"  # TRL pads by default on Hopper, and the indexers must not train on that
    (_, expected), (_, found) = finetune(name, f"{flags} {with_trl(True)} {padding}"), finetune(name, flags)
    assert found[-1] < found[0] and found == pytest.approx(expected, rel=TOLERANCE)


@pytest.mark.parametrize("flags", ["--lora", pytest.param("", marks=pytest.mark.thorough)])
@pytest.mark.parametrize("name", EVERY_MODEL)
def test_fine_tuning_a_bf16_checkpoint_under_autocast(name, flags, finetune):
    flags += " --packing --bf16 true --gradient_checkpointing --learning_rate 1e-2"
    _, losses = finetune(name, f"{flags} --max_steps 8", dtype=torch.bfloat16)
    assert losses[-1] < 0.8 * losses[0]


@pytest.mark.parametrize("name", ["qwen3_5", "deepseek_v32"])
def test_fine_tuning_accumulates_to_the_same_loss(name, finetune):
    flags = "--packing --max_steps 2 --optim sgd --learning_rate 0.1"
    _, found = finetune(name, f"{flags} --per_device_train_batch_size 2 --gradient_accumulation_steps 2")
    assert found == pytest.approx(finetune(name, flags)[1], rel=TOLERANCE)


def test_fine_tuning_on_a_text_file_cut_to_a_length(finetune, tmp_path):
    (tmp_path / "data.txt").write_text("\n\n".join(TEXTS[1::2]))
    _, [loss] = finetune("kimi_linear", "--max_steps 1 --max_length 5", "data.txt")
    ids = torch.tensor([ids[:5] for ids in DOCUMENTS[1::2]], device=DEVICE)
    assert loss == pytest.approx(load("kimi_linear", "kimi_linear")(ids, labels=ids).loss.item(), rel=TOLERANCE)


def test_fine_tuning_on_a_dataset(finetune, tmp_path, monkeypatch):
    config = pytest.importorskip("datasets").config
    monkeypatch.setattr(config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(config, "HF_DATASETS_CACHE", tmp_path / "cache")
    (tmp_path / "corpus").mkdir()
    (tmp_path / "corpus" / "train.csv").write_text("\n".join(["body", *TEXTS[:3]]))
    _, [loss] = finetune("kimi_linear", "--max_steps 1 --column body", "corpus")
    assert loss == pytest.approx(language_loss(load("kimi_linear", "kimi_linear"), DOCUMENTS[:3]), rel=TOLERANCE)


@pytest.mark.parametrize(
    ("flags", "data", "exception", "message"),
    [
        ("", "missing.jsonl", FileNotFoundError, "missing.jsonl"),
        ("", "empty.txt", SystemExit, "empty.txt has no tokens"),
        ("--column body", "data.jsonl", KeyError, "body"),
        ("--pakcing", "data.jsonl", ValueError, "--pakcing"),
    ],
)
def test_fine_tuning_refuses_bad_input(flags, data, exception, message, finetune, tmp_path):
    (tmp_path / "empty.txt").write_text("\n")
    with pytest.raises(exception, match=message):
        finetune("kimi_linear", flags, data)


def test_the_server_loads_a_kernelized_model(tmp_path, monkeypatch, own_mapping, no_interpreter):
    monkeypatch.setitem(sys.modules, "gattn", gattn)
    monkeypatch.setattr("transformers.modeling_utils._kernels_enabled", lambda: False)  # on a GPU it would ask the Hub
    stock = tiny_model("kimi_linear")
    stock.save_pretrained(tmp_path)
    PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE())).save_pretrained(tmp_path)
    loader = runpy.run_path(str(ROOT / "examples" / "serve.py"))["KernelizingLoader"](device=str(DEVICE))
    model, _ = loader.load_model_and_processor(str(tmp_path))
    forwards = [getattr(module.forward, "__module__", "") for module in model.modules()]
    assert any(name.startswith(gattn.__name__) for name in forwards)
    assert error(model(tokens(2, 9)).logits, stock(tokens(2, 9)).logits) < TOLERANCE


def test_the_server_refuses_continuous_batching(monkeypatch):
    monkeypatch.setitem(sys.modules, "gattn", gattn)
    monkeypatch.setattr(sys, "argv", ["serve.py", "--continuous-batching"])
    with pytest.raises(SystemExit, match="paged cache"):
        runpy.run_path(str(ROOT / "examples" / "serve.py"), run_name="__main__")

"""What `kernelize` changes, what it leaves alone, and the tools it has to work with."""

import copy
import json
import pickle

import accelerate.hooks
import kernels
import peft
import pytest
import torch
import transformers
from kernels import Mode
from torch import nn
from torch.distributed.fsdp import fully_shard
from transformers import DataCollatorWithFlattening, KernelConfig, Trainer, TrainingArguments

from helpers.support import DEVICE, gattn
from helpers.tiny_models import (
    CONFIGS,
    GDN_DESIGNS,
    GDN_MODELS,
    KDA_MODELS,
    KDA_PASS,
    TOLERANCE,
    assert_same_gradients,
    compiled,
    delta_attention,
    error,
    gradients,
    logits_one_by_one,
    offsets_of,
    ops_of,
    positions_of,
    process_group,
    snapshot,
    stock_and_kernelized,
    tiny_model,
    tokens,
    without_norms,
)

LAYERS = (
    "chunk_kimi_delta_attention",
    "recurrent_kimi_delta_attention",
    "causal_conv1d_forward",
    "causal_conv1d_fn",
    "causal_conv1d_update",
)
GDN_LAYERS = ("chunk_gated_delta_rule", "recurrent_gated_delta_rule", *LAYERS[2:])
OWN_CODE = """
from transformers import PreTrainedConfig, PreTrainedModel


class OwnConfig(PreTrainedConfig):
    model_type = "own"


class KimiLinearModel(PreTrainedModel):
    config_class = OwnConfig
"""

pytestmark = pytest.mark.usefixtures("own_mapping")
each_design = pytest.mark.parametrize("name", ["kimi_linear", *GDN_DESIGNS])


def each_design_but_in_ci_only(*chosen):
    marks = dict.fromkeys(["kimi_linear", *GDN_DESIGNS], pytest.mark.thorough) | dict.fromkeys(chosen, ())
    return pytest.mark.parametrize("name", [pytest.param(name, marks=mark) for name, mark in marks.items()])


@pytest.fixture
def runs_gattn(calls):
    @torch.no_grad()
    def check(model):
        calls.clear()
        model(tokens(1, 2, model.device))
        assert calls["causal_conv1d"] == calls["chunk_kda"] <= 1
        return bool(calls)

    return check


class OtherNorm(nn.Module):
    def forward(self, hidden_states):
        return 2 * hidden_states


class OtherDecodeOnlyKda(nn.Module):
    has_backward = False

    def forward(self, q, k, v, g, beta, initial_state, output_final_state, normalize=False, **kwargs):
        raise NotImplementedError


class OtherRepository:
    """Stands for a kernel from the Hub."""

    def __init__(self, layer):
        self.layer = layer

    def load(self):
        return self.layer


def other_kernels(device):
    return {
        "RMSNorm": {device: OtherRepository(OtherNorm)},
        "fused_recurrent_kda": {device: OtherRepository(OtherDecodeOnlyKda)},
    }


def has_other_norm(model):
    return model.model.norm.forward.__func__ is OtherNorm.forward


def decode_layer(model):
    swapped = kernels.get_kernelized_layers(model).funcs.get(("model.layers.0.self_attn", "fused_recurrent_kda"))
    return swapped and swapped.repo.load()


@pytest.mark.parametrize("name", KDA_MODELS)
def test_reports_its_swaps_and_keeps_the_checkpoint(name):
    model = tiny_model(name)
    weights = copy.deepcopy(model.state_dict())
    path = "model.language_model.layers.0.self_attn" if name == "glm5_next" else "model.layers.0.self_attn"
    expected = {path: (*LAYERS, type(model.get_submodule(path)).__name__)}
    if name != "glm5_next":
        expected["model.layers.1.self_attn"] = (type(model.model.layers[1].self_attn).__name__,)
    assert without_norms(gattn.kernelize(model, families=["kda"])) == expected
    assert {swap.repo.load() for swap in kernels.get_kernelized_layers(model).funcs.values()} == {
        getattr(gattn.layers, layer) for layer in LAYERS
    }
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)


@pytest.mark.parametrize("name", GDN_MODELS)
def test_reports_its_swaps_for_the_gated_delta_rule(name):
    model = tiny_model(name)
    weights = copy.deepcopy(model.state_dict())
    design = {"qwen3_next": "Qwen3Next", "olmo_hybrid": "OlmoHybrid"}.get(name, "Qwen3_5")
    expected = {"model.layers.0.linear_attn": (*GDN_LAYERS, f"{design}GatedDeltaNet")}
    if name in ("qwen4_moe", "qwen4_exp"):
        expected["model.layers.0.ple"] = ("causal_conv1d_fn",)
    if not name.startswith("qwen4"):
        norms = [path for path, module in model.named_modules() if type(module).__name__.endswith("RMSNorm")]
        expected |= dict.fromkeys(norms, ("RMSNormZeroCentered" if name.startswith("qwen") else "RMSNorm",))
    assert gattn.kernelize(model) == expected
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)


@pytest.mark.parametrize("name", CONFIGS)
def test_unkernelize_restores_everything_after_two_calls(name):
    model = tiny_model(name)
    before = snapshot(model)
    assert gattn.kernelize(model) == gattn.kernelize(model)
    assert snapshot(model) != before
    for _ in range(2):
        gattn.unkernelize(model)
        assert snapshot(model) == before


def test_other_models_stay_stock(runs_gattn):
    earlier, model = tiny_model(), tiny_model()
    before = snapshot(earlier)
    gattn.kernelize(model)
    assert snapshot(earlier) == before
    later = kernels.kernelize(tiny_model(), mode=Mode.INFERENCE)
    assert [runs_gattn(each) for each in (model, earlier, later)] == [True, False, False]


def test_survives_a_move_and_changes_of_mode(runs_gattn):
    model = tiny_model(device="meta")
    gattn.kernelize(model)
    model.to_empty(device="cpu").load_state_dict(tiny_model().state_dict())
    assert runs_gattn(model.to(DEVICE).train())
    assert runs_gattn(model.eval())


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))], ids=["copy", "pickle"]
)
def test_a_copy_is_kernelized_on_its_own(duplicate, runs_gattn):
    _, model = stock_and_kernelized()
    twin = duplicate(model)
    assert runs_gattn(twin)
    gattn.unkernelize(twin)
    assert not runs_gattn(twin) and not twin.model._forward_pre_hooks
    assert runs_gattn(model) and model.model._forward_pre_hooks


def test_switches_on_no_other_kernel():
    kernels.register_kernel_mapping(other_kernels(DEVICE))
    _, model = stock_and_kernelized()
    model.train().eval()
    assert not model.use_kernels and model.kernel_config is None
    assert not kernels.get_kernelized_layers(model).layers


def test_keeps_the_kernels_of_a_plain_kernelize(runs_gattn):
    model = tiny_model()
    with kernels.use_kernel_mapping(other_kernels(DEVICE)):
        kernels.kernelize(model, mode=Mode.INFERENCE)
    gattn.kernelize(model)
    assert runs_gattn(model.train()) and has_other_norm(model)
    gattn.unkernelize(model)
    assert has_other_norm(model) and decode_layer(model) is OtherDecodeOnlyKda


def test_outlasts_a_later_plain_kernelize(runs_gattn):
    _, model = stock_and_kernelized()
    with kernels.use_kernel_mapping(other_kernels(DEVICE)):
        kernels.kernelize(model, mode=Mode.INFERENCE)
    assert runs_gattn(model) and has_other_norm(model)
    assert decode_layer(model) is gattn.layers.recurrent_kimi_delta_attention


def test_keeps_a_kernel_config_in_force(runs_gattn):
    model = tiny_model()
    model.kernel_config = config = KernelConfig(other_kernels(DEVICE), inherit_mapping=False)
    model.set_use_kernels(True)
    gattn.kernelize(model)
    assert runs_gattn(model.train()) and has_other_norm(model) and model.kernel_config is config
    assert decode_layer(model) is gattn.layers.recurrent_kimi_delta_attention
    # The layer that gattn displaced has no backward, so it must not come back in training mode.
    gattn.unkernelize(model)
    assert decode_layer(model) is None
    assert decode_layer(model.eval()) is OtherDecodeOnlyKda


def test_keeps_the_default_kernels_of_from_pretrained(tmp_path, runs_gattn):
    """On the CPU, for which transformers' default mapping would download nothing."""
    tiny_model().save_pretrained(tmp_path)
    kernels.register_kernel_mapping(other_kernels("cpu"))
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    gattn.kernelize(model.model)
    assert runs_gattn(model.train()) and has_other_norm(model) and model.use_kernels


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"families": "kda"}, TypeError, r"expected a list such as \['kda'\]"),
        ({"families": ["kda", "mamba"]}, ValueError, r"\['kda', 'mamba'\], expected one or more of .*'kda'"),
        ({"families": ["hc"]}, ValueError, r"fits KimiLinearForCausalLM: it has only the families \['kda'\]"),
        ({"families": []}, ValueError, "expected one or more of"),
        ({"strict": "no"}, TypeError, "strict is 'no', expected True or False"),
        ({"strict": 0}, TypeError, "strict is 0"),
    ],
)
def test_bad_options(options, kind, message):
    with pytest.raises(kind, match=message):
        gattn.kernelize(tiny_model(), **options)


@pytest.mark.parametrize("function", [gattn.kernelize, gattn.unkernelize])
def test_a_model_must_be_a_module(function):
    with pytest.raises(TypeError, match="model is a str"):
        function("org/model")


def test_nothing_fits():
    namesake = type("KimiLinearDeltaAttention", (nn.Module,), {})()
    causes = {
        nn.Linear(1, 1): "it is none of transformers' own axk2, ",
        namesake: "it is none of",
        tiny_model(layer_types=["full_attention"] * 2): "it holds no KimiLinearDeltaAttention",
    }
    for model, cause in causes.items():
        before = snapshot(model)
        with pytest.raises(ValueError, match=f"no gattn layer fits {type(model).__name__}: {cause}"):
            gattn.kernelize(model)
        assert snapshot(model) == before


def test_a_model_with_the_checkpoints_own_code_gets_the_cause_and_the_remedy(tmp_path, monkeypatch):
    (tmp_path / "own.py").write_text(OWN_CODE)
    classes = {"AutoConfig": "own.OwnConfig", "AutoModel": "own.KimiLinearModel"}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": classes}))
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path)  # so that the path is put back
    config = transformers.AutoConfig.from_pretrained(tmp_path, trust_remote_code=True)
    model = transformers.AutoModel.from_config(config, trust_remote_code=True)
    with pytest.raises(ValueError, match="fits KimiLinearModel: it runs the checkpoint's own code. Load it") as refusal:
        gattn.kernelize(model)
    assert "trust_remote_code=False" in str(refusal.value) and len(str(refusal.value)) < 160


def test_disabled_kernel_mapping(monkeypatch):
    monkeypatch.setattr("kernels._internals.layer.layer._DISABLE_KERNEL_MAPPING", True)
    with pytest.raises(RuntimeError, match="DISABLE_KERNEL_MAPPING"):
        gattn.kernelize(tiny_model())


def test_a_failure_in_a_later_layer_changes_nothing():
    model = tiny_model(layer_types=["linear_attention"] * 2)
    del model.model.layers[1].self_attn._kernel_funcs
    before = snapshot(model)
    with pytest.raises(RuntimeError, match="has no kernel hook 'chunk_kda'"):
        gattn.kernelize(model)
    assert snapshot(model) == before


class IdentityMlp(nn.Module):
    can_torch_compile = True

    def forward(self, x):
        return x


@pytest.mark.parametrize("hooked", ["never", "before", "after"])
def test_a_rule_for_a_class_with_no_hook(hooked, monkeypatch):
    swap = gattn.layers.swaps.ReplaceForward(IdentityMlp)
    rule = gattn.layers.models.Rule("mlp", "kimi_linear", "KimiLinearMLP", swap)
    monkeypatch.setattr(gattn.layers.install, "RULES", (*gattn.layers.models.RULES, rule))
    monkeypatch.setattr(gattn.layers.install, "doubts", lambda *_: ())  # it does not agree with the stock MLP
    model = tiny_model()
    mlp, x = model.model.layers[0].mlp, torch.ones(1, 64, device=DEVICE)
    expected, hook = mlp(x), accelerate.hooks.ModelHook()
    hook.post_forward = lambda module, output: -output
    sign = 1 if hooked == "never" else -1

    if hooked == "before":
        accelerate.hooks.add_hook_to_module(mlp, hook)
    for _ in range(2):
        assert gattn.kernelize(model, families=["mlp"]) == {f"model.layers.{i}.mlp": ("IdentityMlp",) for i in (0, 1)}
    if hooked == "after":
        accelerate.hooks.add_hook_to_module(mlp, hook)
    kernels.kernelize(model, mode=Mode.TRAINING)
    assert torch.equal(mlp(x), sign * x)
    assert not hasattr(type(mlp), "kernel_layer_name")
    gattn.unkernelize(model)
    assert torch.equal(mlp(x), sign * expected)


def backward(model):
    ids = tokens(1, 12)
    model.train()(input_ids=ids, labels=ids, use_cache=False).loss.backward()
    return gradients(model)


@each_design
def test_peft(name, calls):
    config = {
        "task_type": "CAUSAL_LM",
        "target_modules": r".*layers\.0\.\w+_attn\.\w*proj\w*",
        "init_lora_weights": False,
    }
    stock, model = (peft.get_peft_model(tiny_model(name), peft.LoraConfig(**config)) for _ in range(2))
    swapped = {f"base_model.model.{path}": layers for path, layers in gattn.kernelize(tiny_model(name)).items()}
    assert gattn.kernelize(model) == swapped
    assert_same_gradients(backward(model), backward(stock))
    assert calls == ops_of(name)


@pytest.mark.parametrize("reentrant", [False, True])
@each_design_but_in_ci_only("kimi_linear", "qwen3_5", "qwen4_moe")
def test_gradient_checkpointing(name, reentrant, calls):
    stock, model = stock_and_kernelized(name)
    model.activation_checkpointing_enable({"use_reentrant": reentrant})
    assert_same_gradients(backward(model), backward(stock))
    assert calls == {op: 2 * count for op, count in ops_of(name).items()}


@each_design
@process_group()
def test_fsdp2(name, calls):
    model = tiny_model(name)
    for module in (delta_attention(model), *model.model.layers, model):
        fully_shard(module)
    gattn.kernelize(model)
    whole = {key: gradient.full_tensor() for key, gradient in backward(model).items()}
    assert_same_gradients(whole, backward(tiny_model(name)))
    assert calls == ops_of(name)


def test_trainer_with_the_flattening_collator(tmp_path, calls):
    stock, model = stock_and_kernelized()
    lengths = [7, 5]
    ids = tokens(1, sum(lengths))
    arguments = TrainingArguments(
        tmp_path, max_steps=1, optim="sgd", learning_rate=100, max_grad_norm=0, save_strategy="no", report_to=[]
    )
    dataset = [{"input_ids": document.tolist()} for document in ids[0].split(lengths)]
    Trainer(model, arguments, DataCollatorWithFlattening(), dataset).train()
    assert calls == KDA_PASS

    labels = ids[0].masked_fill(positions_of(lengths)[0] == 0, -100)
    nn.functional.cross_entropy(logits_one_by_one(stock, ids, lengths)[0, :-1], labels[1:]).backward()
    steps = {name: (stock.get_parameter(name) - weight) / 100 for name, weight in model.named_parameters()}
    assert_same_gradients(steps, gradients(stock))


@each_design
@torch.no_grad()
def test_offloading(name, tmp_path, calls):
    stock, ids = tiny_model(name), tokens(1, 7)
    stock.save_pretrained(tmp_path)
    main = 0 if DEVICE == "cuda" else "cpu"
    parts = [f"model.{key}" for key, _ in stock.model.named_children() if key != "layers"]
    device_map = dict.fromkeys(
        [*parts, *(f"model.layers.{i}" for i in range(len(stock.model.layers))), "lm_head"], main
    )
    model = type(stock).from_pretrained(
        tmp_path,
        device_map=device_map | {"model.layers.0": "disk"},
        offload_folder=tmp_path / "disk",
        use_kernels=False,
    )
    gattn.kernelize(model)
    prompt = model(ids[:, :-1])
    logits = torch.cat([prompt.logits, model(ids[:, -1:], cache=prompt.cache).logits], dim=1)
    assert delta_attention(model).conv1d.weight.is_meta
    assert calls == ops_of(name, steps=1)
    assert error(logits, stock(ids).logits) < TOLERANCE


@each_design_but_in_ci_only("kimi_linear", "qwen3_5", "qwen4_moe")
def test_compiled_packed_training(name):
    stock, model = stock_and_kernelized(name)
    lengths = [7, 5]
    ids = tokens(1, sum(lengths))
    packing = {"position_ids": positions_of(lengths), "cu_seq_lens_q": offsets_of(lengths), "use_cache": False}
    logits = compiled(model.train())(ids, **packing).logits
    expected = logits_one_by_one(stock, ids, lengths)
    assert error(logits, expected) < TOLERANCE
    logits.logsumexp(-1).sum().backward()
    expected.logsumexp(-1).sum().backward()
    assert_same_gradients(gradients(model), gradients(stock))


@each_design_but_in_ci_only("kimi_linear", "qwen3_next")
@torch.no_grad()
def test_compiled_decoding(name):
    stock, model = stock_and_kernelized(name)
    ids = tokens(1, 7)
    cache, step = model(ids[:, :5]).cache, compiled(model)
    logits = torch.cat([step(token, cache=cache).logits for token in ids[:, 5:].split(1, dim=1)], dim=1)
    assert error(logits, stock(ids).logits[:, 5:]) < TOLERANCE


@torch.no_grad()
def test_a_compiled_model_refuses_packing_by_positions_alone():
    """On the CPU, since a failed assertion on a GPU would end every later test of the process."""
    stock, model = stock_and_kernelized(device="cpu")
    torch.compiler.reset()
    model, ids = torch.compile(model, fullgraph=True, backend="aot_eager"), tokens(1, 7, "cpu")
    logits = model(ids, position_ids=positions_of([7]).cpu(), use_cache=False).logits
    assert error(logits, stock(ids).logits) < TOLERANCE
    with pytest.raises(RuntimeError, match="needs cu_seq_lens_q"):
        model(ids, position_ids=positions_of([4, 3]).cpu(), use_cache=False)

"""The hyper-connection layers beside other code that takes hold of a module: sharding, offloading, hooks, patches."""

import copy
import functools

import accelerate
import kernels
import peft
import pytest
import torch
from kernels import LayerRepository, Mode
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointImpl, checkpoint_wrapper
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.utils import parametrize

from helpers.hc_models import (
    FUSED,
    HEAD,
    LAYERS,
    UNFUSED,
    assert_same_step,
    every_model_but_on_the_cpu_only,
    first_layer,
    hc_model,
    op_calls,
    stock_and_kernelized,
    train_step,
)
from helpers.support import DEVICE, REPO_ID, VERSION, gattn
from helpers.tiny_models import (
    TOLERANCE,
    VISION,
    error,
    process_group,
    tokens,
)

pytestmark = pytest.mark.usefixtures("own_mapping")


def shard(model, connection_policy=None, **options):
    """Each hyper-connection by itself, as for fp32 modules in a bf16 model."""
    for layer in model.get_decoder().layers:
        for connection in (layer.attn_hc, layer.ffn_hc):
            fully_shard(connection, **options | ({"mp_policy": connection_policy} if connection_policy else {}))
        fully_shard(layer, **options)
    return fully_shard(model, **options)


@pytest.mark.parametrize("checkpointing", [False, True])
@every_model_but_on_the_cpu_only("deepseek_v4")
@process_group()
def test_fsdp2(name, checkpointing, calls):
    stock, model = hc_model(name), shard(hc_model(name))
    gattn.kernelize(model, families=["hc"])
    if checkpointing:
        model.activation_checkpointing_enable({"use_reentrant": False})
    # FSDP2 must learn when the backward leaves ffn_hc, or it holds every layer's whole gradients until the end.
    layer, reduced = first_layer(model), []
    attn_fn = layer.attn_hc.fn
    layer.ffn_hc.set_all_reduce_hook(lambda _: reduced.append(attn_fn.grad is None))
    assert_same_step(train_step(model), train_step(stock))
    assert reduced == [True]
    assert calls == op_calls(name, layer_runs=1 + checkpointing)


@pytest.mark.parametrize(
    "connection_policy",
    [None, MixedPrecisionPolicy(param_dtype=torch.float32, cast_forward_inputs=False)],
    ids=["bf16", "fp32"],
)
@process_group()
@torch.no_grad()
def test_fsdp2_mixed_precision_rounds_no_mixing_weight(connection_policy, calls):
    _, model = stock_and_kernelized()
    unsharded = copy.deepcopy(model)
    for key, parameter in unsharded.named_parameters():
        if not (connection_policy and "_hc." in key):
            parameter.data = parameter.data.bfloat16()
    shard(model, connection_policy, mp_policy=MixedPrecisionPolicy(param_dtype=torch.bfloat16))
    layer_outputs = [
        each(tokens(1, 2), output_hidden_states=True, tie_last_hidden_states=False) for each in (model, unsharded)
    ]
    assert torch.equal(*(output.hidden_states[1] for output in layer_outputs))
    assert calls == op_calls("deepseek_v4", passes=2)


@pytest.mark.parametrize("kernelize_first", [False, True])
@every_model_but_on_the_cpu_only("deepseek_v4")
@torch.no_grad()
def test_offloading(name, kernelize_first, tmp_path, calls):
    stock, model, ids = hc_model(name, layers=2), hc_model(name, layers=2, device="cpu"), tokens(1, 2)
    main = 0 if DEVICE == "cuda" else "cpu"
    text = "model.language_model" if name in VISION else "model"
    device_map = {"": main, f"{text}.layers.1": "disk", f"{text}.hc_head": "disk"}
    if kernelize_first:
        gattn.kernelize(model, families=["hc"])
    accelerate.dispatch_model(model, device_map, offload_dir=tmp_path)
    if not kernelize_first:
        gattn.kernelize(model, families=["hc"])
    expected = stock(ids, use_cache=False).logits
    assert error(model(ids, use_cache=False).logits, expected) < TOLERANCE
    assert model.get_decoder().layers[1].ffn_hc.fn.is_meta
    gattn.unkernelize(model)
    assert error(model(ids, use_cache=False).logits, expected) < TOLERANCE
    assert calls == op_calls(name, layer_runs=2)


def with_peft(**options):
    def wrap(model):
        torch.manual_seed(0)
        return peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False, **options))

    return wrap


def with_checkpoint_wrapper(model):
    layer = first_layer(model)
    layer.ffn_hc = checkpoint_wrapper(layer.ffn_hc, CheckpointImpl.REENTRANT)
    return model


def with_parametrization(model):
    parametrize.register_parametrization(first_layer(model).ffn_hc, "fn", nn.Softsign())
    return model


def with_own_subclass(model):
    connection = first_layer(model).ffn_hc
    gattn.unkernelize(connection)

    class Doubling(type(connection)):
        def forward(self, hidden_streams):
            return super().forward(2 * hidden_streams)

    connection.__class__ = Doubling
    return model


@pytest.mark.parametrize(
    ("change", "expected_calls"),
    [
        (with_peft(target_modules=["q_a_proj"], modules_to_save=["ffn_hc"]), UNFUSED),
        (with_peft(target_modules=[], target_parameters=["ffn_hc.fn"]), UNFUSED),
        (with_checkpoint_wrapper, UNFUSED | {"hc_pre": 3}),
        (with_parametrization, FUSED),
        (with_own_subclass, UNFUSED | {"hc_pre": 1}),
    ],
    ids=["modules_to_save", "target_parameters", "checkpoint_wrapper", "parametrization", "subclass"],
)
@pytest.mark.parametrize("kernelize_first", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_a_changed_ffn_hc(change, expected_calls, kernelize_first, calls):
    stock, model = stock_and_kernelized() if kernelize_first else (hc_model(), hc_model())
    stock, model = change(stock), change(model)
    if not kernelize_first:
        gattn.kernelize(model, families=["hc"])
    assert_same_step(train_step(model, 2), train_step(stock, 2))
    assert calls == expected_calls | HEAD


def negate_collapsed(module, args, output):
    if hasattr(module, "fn"):
        (streams,), (post, collapsed) = args, output
        return post + streams.mean(-1), -collapsed


def add_accelerate_hook(connection):
    class Doubling(accelerate.hooks.ModelHook):
        def pre_forward(self, module, streams):
            return (2 * streams,), {}

    accelerate.hooks.add_hook_to_module(connection, Doubling(), append=True)


def append_accelerate_hook(connection):
    accelerate.hooks.add_hook_to_module(connection, accelerate.hooks.AlignDevicesHook())
    add_accelerate_hook(connection)


def wrap_accelerates_forward(connection):
    moving = accelerate.hooks.add_hook_to_module(connection, accelerate.hooks.AlignDevicesHook()).forward
    connection.forward = lambda streams: moving(2 * streams)


@pytest.mark.parametrize(
    "watch",
    [
        lambda connection: connection.register_forward_hook(negate_collapsed),
        lambda connection: connection.register_forward_pre_hook(lambda module, args: 2 * args[0]),
        lambda connection: nn.modules.module.register_module_forward_hook(negate_collapsed),
        add_accelerate_hook,
        append_accelerate_hook,
        wrap_accelerates_forward,
    ],
    ids=["forward", "pre", "global", "accelerate", "appended", "around accelerate"],
)
@torch.no_grad()
def test_a_users_hook_on_ffn_hc_sees_and_changes_what_it_does_in_stock(watch, calls):
    logits = []
    for model in stock_and_kernelized("hy_v4"):
        with watch(first_layer(model).ffn_hc) or torch.no_grad():
            logits.append(model(tokens(1, 2)).logits)
    assert error(*logits) < TOLERANCE
    assert calls == UNFUSED | HEAD


@pytest.mark.parametrize("patched", ["module", "class"])
@torch.no_grad()
def test_a_patched_forward_stays(patched, monkeypatch, calls):
    model, seen = hc_model(), []
    owner = first_layer(model) if patched == "module" else type(first_layer(model))
    forward = owner.forward
    monkeypatch.setattr(owner, "forward", functools.wraps(forward)(lambda *a, **k: seen.append(1) or forward(*a, **k)))
    gattn.kernelize(model, families=["hc"])
    model(tokens(1, 2))
    assert seen == [1]
    assert calls == {"hc_pre": 2} | HEAD


@pytest.mark.parametrize("streams", [1, 9])
def test_stream_counts_that_the_ops_refuse_stay_stock(streams):
    model = hc_model("glm5_next", hc_mult=streams)
    assert gattn.kernelize(model) == gattn.kernelize(model, families=["kda"])
    with pytest.raises(ValueError, match="hc_mult outside 2 to 8"):
        gattn.kernelize(model, families=["hc"])


@torch.no_grad()
def test_no_sinkhorn_iterations_are_one_as_in_stock():
    stock, model = stock_and_kernelized(hc_sinkhorn_iters=0)
    assert error(model(tokens(1, 2)).logits, stock(tokens(1, 2)).logits) < TOLERANCE


def replica_with_halved_weights(module):
    """What `nn.DataParallel` makes for each GPU."""
    replica = module._replicate_for_data_parallel()
    replica._modules.update({key: replica_with_halved_weights(child) for key, child in module.named_children()})
    for key, parameter in module._parameters.items():
        setattr(replica, key, None if parameter is None else parameter.detach() / 2)
    return replica


@torch.no_grad()
def test_data_parallel_replicas_run_their_own_weights(calls):
    stock, model = map(replica_with_halved_weights, stock_and_kernelized())
    assert error(model(tokens(1, 2)).logits, stock(tokens(1, 2)).logits) < TOLERANCE
    assert calls == FUSED | HEAD


@pytest.mark.parametrize(
    ("policy", "expected_calls"),
    [({"param_dtype": torch.bfloat16}, UNFUSED), ({"output_dtype": torch.bfloat16}, FUSED)],
)
@process_group()
@torch.no_grad()
def test_an_fsdp2_policy_on_ffn_hc_does_not_round_the_residual(policy, expected_calls, calls):
    _, model = stock_and_kernelized("hy_v4")
    layer, seen = first_layer(model), []
    for projection in (layer.self_attn.o_proj, layer.mlp.down_proj):
        nn.init.zeros_(projection.weight)
    layer.post_attention_layernorm.register_forward_pre_hook(lambda module, args: args[0].float())
    layer.register_forward_hook(lambda module, args, output: seen.append(torch.equal(output[0], args[0])))
    fully_shard(layer.ffn_hc, mp_policy=MixedPrecisionPolicy(**policy))
    fully_shard(model)(tokens(1, 2))
    assert seen == [True]
    assert calls == expected_calls | HEAD


def map_by_hand(module, layer, monkeypatch):
    for attribute in ("kernel_layer_name", "kernel_condition"):
        monkeypatch.setattr(type(module), attribute, None, raising=False)
    kernels.replace_kernel_forward_from_hub(type(module), layer)
    repository = LayerRepository(REPO_ID, layer_name=layer, version=VERSION, trust_remote_code=True)
    kernels.register_kernel_mapping({layer: {DEVICE: repository}})


@pytest.mark.parametrize(("part", "expected_calls"), [("connections", {"hc_pre": 2}), ("decoder", {"hc_post": 2})])
@pytest.mark.parametrize("name", ["deepseek_v4", "hy_v4"])
def test_one_layer_alone_through_a_kernels_mapping(name, part, expected_calls, monkeypatch, calls):
    stock, model = hc_model(name), hc_model(name)
    decoder, connection, _ = LAYERS[name]
    layer = first_layer(model)
    map_by_hand(*((layer, decoder) if part == "decoder" else (layer.ffn_hc, connection)), monkeypatch)
    kernels.kernelize(model, mode=Mode.TRAINING | Mode.TORCH_COMPILE)
    assert_same_step(train_step(model, 2), train_step(stock, 2))
    assert calls == expected_calls

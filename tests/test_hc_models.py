"""Models with gattn's hyper-connection layers against stock transformers."""

import copy
import functools
import inspect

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
from transformers import DynamicCache

from support import DEVICE, REPO_ID, VERSION, gattn
from tiny_models import (
    CONFIGS,
    GRADIENT_TOLERANCE,
    HC_MODELS,
    TOLERANCE,
    assert_same_gradients,
    compiled,
    count_op_calls,
    error,
    gradients,
    process_group,
    tiny_model,
    tokens,
)

# For the decoder layer, the hyper-connections and the head.
LAYERS = {
    "deepseek_v4": ("DeepseekV4DecoderLayer", "ManifoldHyperConnection", "HyperHead"),
    "glm5_next": ("Glm5NextTextDecoderLayer", "ManifoldHyperConnection", None),
    "hy_v4": ("HYV4DecoderLayer", "IndependentHyperConnection", "HyperHead"),
}
# Far from the ops' defaults and from each other, so that a setting that is lost or misplaced shows.
SETTINGS = {"hc_eps": 0.05, "rms_norm_eps": 0.01, "hc_sinkhorn_iters": 2, "hc_magnitude": 1.5}
FUSED = {"hc_pre": 1, "hc_post_pre": 1, "hc_post": 1}
UNFUSED = {"hc_pre": 2, "hc_post": 2}
HEAD = {"hc_head": 1}
# For comparisons of rounding errors, which more tokens make steadier.
ROUNDED_TOKENS = 64 if DEVICE == "cuda" else 8

every_model = pytest.mark.parametrize("name", HC_MODELS)


def every_model_but_on_the_cpu_only(chosen):
    models = [pytest.param(name, marks=() if name == chosen else pytest.mark.gpu) for name in HC_MODELS]
    return pytest.mark.parametrize("name", models)


@pytest.fixture(autouse=True)
def own_mapping():
    with kernels.use_kernel_mapping({}, inherit_mapping=False):
        yield


@pytest.fixture
def calls(monkeypatch):
    return count_op_calls(monkeypatch)


def hc_model(name="deepseek_v4", layers=1, **options):
    """With random gates: the stock ones start out nearly constant, and `comb` nearly symmetric."""
    first_layers = {key: value[:layers] for key, value in CONFIGS[name].items() if key.endswith("_types")}
    model = tiny_model(name, num_hidden_layers=layers, **SETTINGS | first_layers | options)
    generator = torch.Generator().manual_seed(2)
    for key, parameter in model.named_parameters():
        if spread := {"fn": (0, 0.1), "scale": (1, 0.3), "base": (0, 1)}.get(kind_of(key)):
            parameter.data.copy_(torch.empty(parameter.shape).normal_(*spread, generator=generator))
    return model


def stock_and_kernelized(name="deepseek_v4", **options):
    stock, model = hc_model(name, **options), hc_model(name, **options)
    gattn.kernelize(model, families=["hc"])
    return stock, model


def kind_of(parameter_name):
    return parameter_name.rpartition(".")[2].removeprefix("hc_")


def first_layer(model):
    return model.get_decoder().layers[0]


def op_calls(name, layer_runs=1, passes=1):
    head = HEAD if LAYERS[name][2] else {}
    return {op: count * layer_runs * passes for op, count in FUSED.items()} | dict.fromkeys(head, passes)


def train_step(model, length=3):
    """The logits, and the gradients of a loss that every token adds to."""
    logits = model.train()(input_ids=tokens(1, length), use_cache=False).logits
    nn.functional.cross_entropy(logits[0].float(), tokens(2, length)[1]).backward()
    return logits, {key: getattr(grad, "full_tensor", grad.clone)() for key, grad in gradients(model).items()}


def joined(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors])


def assert_same_step(actual, expected):
    assert error(actual[0], expected[0]) < TOLERANCE
    assert_same_gradients(actual[1], expected[1])
    # Within a module, the gradient of `fn` would hide these.
    for kind in ("scale", "base"):
        if keys := [key for key in expected[1] if kind_of(key) == kind]:
            assert error(*(joined(step[1][key] for key in keys) for step in (actual, expected))) < GRADIENT_TOLERANCE


def assert_as_exact_as_stock(actual, stock, exact):
    """Both errors come mostly from the other layers' rounding, which falls differently in the two models."""
    assert actual[0].dtype == stock[0].dtype
    assert error(actual[0], exact[0]) < 1.5 * error(stock[0], exact[0])
    actual, stock, exact = (joined(step[1][key] for key in exact[1]) for step in (actual, stock, exact))
    assert error(actual, exact) < 1.5 * error(stock, exact)


@every_model
def test_reports_its_swaps_and_keeps_signatures_and_checkpoint(name):
    def arguments(forward):
        return [(p.name, p.kind, p.default) for p in inspect.signature(forward).parameters.values()]

    stock, model = hc_model(name), hc_model(name)
    root = "model.language_model" if name == "glm5_next" else "model"
    decoder, connection, head = LAYERS[name]
    expected = {"layers.0": decoder, "layers.0.attn_hc": connection, "layers.0.ffn_hc": connection, "hc_head": head}
    swapped = gattn.kernelize(model, families=["hc"])
    assert swapped == {f"{root}.{path}": (layer,) for path, layer in expected.items() if layer}
    for path, (layer,) in swapped.items():
        forward = model.get_submodule(path).forward
        assert forward.__func__ is getattr(gattn.layers, layer).forward
        assert arguments(forward) == arguments(stock.get_submodule(path).forward)
    torch.testing.assert_close(model.state_dict(), stock.state_dict(), rtol=0, atol=0)


@every_model
def test_logits_and_gradients(name, calls):
    stock, model = stock_and_kernelized(name, layers=2)
    assert_same_step(train_step(model, 5), train_step(stock, 5))
    assert calls == op_calls(name, layer_runs=2)


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "streams", "width"), [("deepseek_v4", 4, 4096), ("hy_v4", 3, 2816)])
def test_real_widths(name, streams, width):
    stock, model = stock_and_kernelized(name, hc_mult=streams, hidden_size=width, initializer_range=0.02)
    for each in (stock, model):
        for key, parameter in each.named_parameters():
            if kind_of(key) == "fn":
                parameter.data *= (64 / width) ** 0.5
    assert_same_step(train_step(model, 70), train_step(stock, 70))


@every_model
@torch.no_grad()
def test_cached_generation_with_left_padding(name, calls):
    stock, model = stock_and_kernelized(name, layers=2)
    mask = torch.tensor([[1, 1, 1], [0, 1, 1]], device=DEVICE)
    options = {"max_new_tokens": 2, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}
    actual, expected = (each.generate(tokens(2, 3) * mask, attention_mask=mask, **options) for each in (model, stock))
    assert torch.equal(actual.sequences, expected.sequences)
    assert error(torch.stack(actual.logits), torch.stack(expected.logits)) < TOLERANCE
    assert calls == op_calls(name, layer_runs=2, passes=2)


@every_model
@torch.no_grad()
def test_attention_and_mlp_get_the_stock_arguments(name):
    def arguments(model):
        seen = []

        def note(module, args, kwargs):
            seen.append((len(args), {key: type(value) for key, value in kwargs.items()}))

        for layer in model.get_decoder().layers:
            for block in (layer.self_attn, layer.mlp):
                block.register_forward_pre_hook(note, with_kwargs=True)
        model(tokens(1, 1), num_items_in_batch=1)
        return seen

    stock, model = stock_and_kernelized(name, layers=2)
    assert arguments(model) == arguments(stock) != []


@torch.no_grad()
def test_glm5_next_passes_picks_to_a_layer_that_shares_them():
    sharing = {"layer_types": ["indexed_attention"] * 2, "indexer_types": ["full", "shared"]}
    stock, model = stock_and_kernelized("glm5_next", layers=2, **sharing)
    assert error(model(tokens(1, 2)).logits, stock(tokens(1, 2)).logits) < TOLERANCE


@pytest.mark.parametrize("families", [["hc"], ["kda"], None], ids=str)
@torch.no_grad()
def test_glm5_next_has_two_families(families, calls):
    model, ids = hc_model("glm5_next"), tokens(1, 2)
    expected = model(ids, use_cache=False).logits
    gattn.kernelize(model, families=families)
    assert error(model(ids, use_cache=False).logits, expected) < TOLERANCE
    ops = {"hc": FUSED, "kda": {"causal_conv1d": 1, "chunk_kda": 1}}
    assert calls == {op: 1 for family in families or ops for op in ops[family]}


@torch.no_grad()
def test_recorded_outputs(calls):
    stock, model = stock_and_kernelized(layers=2)
    wanted = {"output_hidden_states": True, "output_router_logits": True, "output_attentions": True}
    actual, expected = (each(tokens(1, 2), **wanted) for each in (model, stock))
    for key in ("hidden_states", "router_logits", "attentions"):
        assert len(actual[key]) == len(expected[key]) > 0
        assert all(error(*pair) < TOLERANCE for pair in zip(actual[key], expected[key], strict=True))
    assert calls == op_calls("deepseek_v4", layer_runs=2)


def rename_cache(layer, args, kwargs):
    return args, {"past_key_values" if key == "cache" else key: value for key, value in kwargs.items()}


@torch.no_grad()
def test_the_caches_old_name():
    _, model = stock_and_kernelized("hy_v4")
    first_layer(model).register_forward_pre_hook(rename_cache, with_kwargs=True)
    with pytest.warns(FutureWarning, match="past_key_values"):
        assert model(tokens(1, 1), use_cache=True).cache.get_seq_length() == 1


@torch.no_grad()
def test_modes_copies_and_unkernelize(calls):
    stock, model = stock_and_kernelized("hy_v4")
    ids = tokens(1, 1)
    twin = copy.deepcopy(kernels.kernelize(model.train(), mode=Mode.TRAINING)).eval()
    gattn.unkernelize(model)
    assert torch.equal(model(ids).logits, stock(ids).logits) and not calls
    for parameter in model.parameters():
        parameter.zero_()
    assert error(twin(ids).logits, stock(ids).logits) < TOLERANCE
    assert calls == FUSED | HEAD


@every_model_but_on_the_cpu_only("deepseek_v4")
def test_bf16(name):
    stock, model = stock_and_kernelized(name, dtype=torch.bfloat16)
    exact = copy.deepcopy(stock).float()
    assert_as_exact_as_stock(*(train_step(each, ROUNDED_TOKENS) for each in (model, stock, exact)))


@every_model_but_on_the_cpu_only("hy_v4")
def test_autocast(name):
    stock, model = stock_and_kernelized(name)
    exact = copy.deepcopy(stock)
    for each in (stock, model):
        each.forward = torch.autocast(DEVICE, torch.bfloat16)(each.forward)
    assert_as_exact_as_stock(*(train_step(each, ROUNDED_TOKENS) for each in (model, stock, exact)))


@pytest.mark.parametrize("reentrant", [False, True])
@every_model_but_on_the_cpu_only("deepseek_v4")
def test_gradient_checkpointing(name, reentrant, calls):
    stock, model = stock_and_kernelized(name)
    model.activation_checkpointing_enable({"use_reentrant": reentrant})
    assert_same_step(train_step(model), train_step(stock))
    assert calls == op_calls(name, layer_runs=2)


def test_checkpointing_drops_the_cache_only_where_there_are_gradients():
    _, model = stock_and_kernelized("hy_v4")
    model.train().activation_checkpointing_enable()
    cache = DynamicCache(config=model.config)
    with pytest.warns(UserWarning, match="ignores the cache"):
        model(tokens(1, 1), cache=cache)
    assert cache.get_seq_length() == 0
    with torch.no_grad():
        model(tokens(1, 1), cache=cache)
    assert cache.get_seq_length() == 1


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
    text = "model.language_model" if name == "glm5_next" else "model"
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
        gattn.kernelize(model)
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
    gattn.kernelize(model)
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
def test_one_layer_alone_by_a_plain_route(name, part, expected_calls, monkeypatch, calls):
    stock, model = hc_model(name), hc_model(name)
    decoder, connection, _ = LAYERS[name]
    layer = first_layer(model)
    map_by_hand(*((layer, decoder) if part == "decoder" else (layer.ffn_hc, connection)), monkeypatch)
    kernels.kernelize(model, mode=Mode.TRAINING | Mode.TORCH_COMPILE)
    assert_same_step(train_step(model, 2), train_step(stock, 2))
    assert calls == expected_calls


@every_model_but_on_the_cpu_only("hy_v4")
def test_compiled_training(name, monkeypatch):
    stock, model = stock_and_kernelized(name)
    if name != "glm5_next":  # Dynamo can't checkpoint its KDA module, stock or not.
        model.activation_checkpointing_enable({"use_reentrant": False})
    traced = []

    @torch.compiler.assume_constant_result  # So it runs during the trace, and leaves no side effect in the graph.
    def note():
        traced.append("hc_post_pre")

    def fused(*args, **kwargs):
        note()
        return gattn.ops.hc.hc_post_pre(*args, **kwargs)

    monkeypatch.setattr(gattn.layers.hc, "hc_post_pre", fused)
    # On CUDA, inductor in torch 2.11 can't lower the searchsorted in the indexer of hy_v4, and is slow on glm5_next.
    logits, grads = train_step(compiled(model, inductor=DEVICE == "cuda" and name == "deepseek_v4"))
    assert_same_step((logits, {key.removeprefix("_orig_mod."): grad for key, grad in grads.items()}), train_step(stock))
    assert traced

"""`kernelize` under an unseen release of transformers: here, the installed one with a model's file edited."""

import ast
import contextlib
import functools
import importlib.util
import logging
import re
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import accelerate
import kernels
import peft
import pytest
import torch
import transformers
from torch.distributed.fsdp import fully_shard

from helpers.support import DEVICE, gattn
from helpers.tiny_models import CONFIGS, GDN_MODELS, TOLERANCE, error, process_group, snapshot, tiny_model, tokens

pytestmark = pytest.mark.usefixtures("own_mapping")
twins, verdict = gattn.layers.agreement.twin, gattn.layers.agreement.verdict
modeling = twins.modeling_module

REMEDIES = r'Run `pip install "transformers\[kernels\]==[\d.]+"`, or pass strict=False'


@pytest.fixture(autouse=True)
def probes(monkeypatch):
    """The families that were probed, with no verdict left by earlier tests."""
    probed, probe = [], verdict._probe
    monkeypatch.setattr(verdict, "VERDICTS", {})
    monkeypatch.setattr(verdict, "_probe", lambda *arguments: probed.append(arguments[1]) or probe(*arguments))
    return probed


@pytest.fixture
def recorded_release():
    if transformers.__version__ not in gattn.layers.agreement.tested.RELEASES:
        pytest.skip("needs a release of transformers whose code is known")


@pytest.fixture
def unseen(monkeypatch):
    """No fingerprint of a file or a function is known, but the code does what it did."""
    for name in ("files_fingerprint", "function_fingerprint"):
        monkeypatch.setattr(verdict, name, lambda _: "unseen")


@pytest.fixture
def edited_model(recorded_release, monkeypatch, tmp_path):
    """Builds a tiny model from a copy of its modeling file, in which each edit is `(class or function, old, new)`."""

    def build(name, *edits, **settings):
        stock, original = tiny_model(name), modeling(name)
        # Unparsing drops the comments and changes the layout.
        parts = ast.parse(Path(original.__file__).read_text()).body
        texts = {getattr(part, "name", part): ast.unparse(part) for part in parts}
        for part, old, new in edits:
            assert old in texts[part]
            texts[part] = texts[part].replace(old, new)
        path = tmp_path / "transformers" / "models" / name / f"modeling_{name}.py"
        path.parent.mkdir(parents=True)
        path.write_text("\n".join(texts.values()) + "\n")

        spec = importlib.util.spec_from_file_location(original.__name__, path)
        monkeypatch.setitem(sys.modules, spec.name, module := importlib.util.module_from_spec(spec))
        spec.loader.exec_module(module)
        vars(stock.config.get_text_config()).update(settings)
        return getattr(module, type(stock).__name__)(stock.config).to(DEVICE).eval()

    return build


def before(statement, new):
    """An edit's `old` and `new`, for more lines in a method."""
    return statement, "\n        ".join([*new.splitlines(), statement])


def each(cases):
    return pytest.mark.parametrize("case", cases.values(), ids=cases)


def test_the_version_number_plays_no_part(recorded_release, monkeypatch, probes):
    model = tiny_model("glm5_next")
    monkeypatch.setattr("transformers.__version__", "7.0.0")
    assert gattn.kernelize(model) and not probes


def test_comments_docstrings_annotations_and_layout_need_no_probe(edited_model, probes):
    edits = [
        ("DeepseekV32Indexer", "Selects the top-k tokens", "Chooses\n\n the best tokens"),
        ("DeepseekV32Indexer", "q_resid: torch.Tensor", "q_resid: 'Latent'"),
        ("DeepseekV32Attention", "cos, sin = position_embeddings", "(cos,\n sin) = position_embeddings  # RoPE"),
        ("DeepseekV32Attention", "q_states =", "q_states: torch.Tensor ="),
    ]
    assert gattn.kernelize(edited_model("deepseek_v32", *edits)) and not probes


@pytest.mark.parametrize("name", CONFIGS)
def test_the_probe_accepts_each_model_at_its_real_size(name, unseen, probes, caplog):
    config = twins.default_config(name)
    with torch.device("meta"):
        model = getattr(modeling(name), type(config).__name__.replace("Config", "Model"))(config)
    with caplog.at_level(logging.INFO, "gattn"):
        assert gattn.kernelize(model) == gattn.kernelize(model)
    assert sorted(probes) == sorted({rule.family for rule in gattn.layers.models.RULES if rule.model_type == name})
    assert [f"agree with the installed {name}" in message for message in caplog.messages] == [True] * len(probes)


TOPK_SHARED_LATE = {
    "num_hidden_layers": 4,
    "layer_types": ["indexed_attention", "linear_attention", "indexed_attention", "indexed_attention"],
    "indexer_types": ["full", "full", "full", "shared"],
    "mlp_layer_types": ["dense"] * 4,
}
PLE_LATE = {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "linear_attention", "indexed_attention", "linear_attention"],
    "ple_layer_ids": [4],
    "eos_token_id": [1, 2, 3, 4],
}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in CONFIGS if name not in GDN_MODELS),
        *(pytest.param(name, {}, marks=pytest.mark.thorough) for name in GDN_MODELS),
        ("bailing_hybrid", {"kda_safe_gate": False}),
        ("glm5_next", {"linear_lower_bound": None, "index_kpool_always_select_tail": False, "hc_mult": 2}),
        ("glm5_next", TOPK_SHARED_LATE),
        ("deepseek_v4", {"layer_types": ["sliding_attention"] * 2, "return_dict": False}),
        ("deepseek_v32", {"attention_bias": True, "attention_dropout": 0.1, "dtype": torch.bfloat16}),
        ("olmo_hybrid", {"linear_allow_neg_eigval": False, "num_key_value_heads": 1}),
        ("qwen4_moe", PLE_LATE),
        ("mistral_large4", {"kv_source_layers": [0, 0], "no_rope_layers": [1, 1]}),
    ],
    ids=lambda x: x if isinstance(x, str) else ", ".join(x),
)
def test_the_probe_accepts_other_configs_and_leaves_them_alone(name, options, unseen, probes):
    model = tiny_model(name, **options)
    config = model.config.to_dict()
    assert gattn.kernelize(model) and probes
    assert model.config.to_dict() == config


V32_OUTPUT = "attn_output = self.o_proj(attn_output)"
KDA_OUTPUT = "output = self.o_proj(output)"
EQUIVALENT = {
    "other arithmetic": (
        "kimi_linear",
        ("KimiLinearForgetGate", "-decay_rate * g_softplus", "-(g_softplus * decay_rate)"),
    ),
    "a renamed local": ("bailing_hybrid", ("BailingHybridDeltaAttention", "seq_len", "length")),
    "another loop": (
        "deepseek_v4",
        ("DeepseekV4HyperConnection", "(self.hc_sinkhorn_iters - 1)", "(1, self.hc_sinkhorn_iters)"),
    ),
    "a helper": ("glm_moe_dsa", ("apply_rotary_pos_emb_interleave", "q1 * cos - q2 * sin", "-sin * q2 + cos * q1")),
    "a branch that runs both ways": (
        "deepseek_v32",
        ("DeepseekV32Attention", *before(V32_OUTPUT, "if seq_length == 1:\n    attn_output = attn_output.clone()")),
    ),
    "a new guard": (
        "deepseek_v32",
        ("DeepseekV32Attention", *before(V32_OUTPUT, "if batch_size > 9000:\n    raise ValueError(batch_size)")),
    ),
    "a submodule that gattn calls": ("hy_v4", ("HYV4RMSNorm", "return self.weight *", "return (1 + self.weight) *")),
}


@each(EQUIVALENT)
@torch.no_grad()
def test_a_release_that_agrees_is_supported(case, edited_model, probes):
    model, ids = edited_model(*case), tokens(1, 4)
    expected = model(ids).logits
    assert gattn.kernelize(model) and probes
    assert error(model(ids).logits, expected) < TOLERANCE


def in_v32_attention(new):
    return "deepseek_v32", ("DeepseekV32Attention", *before(V32_OUTPUT, new))


# The model, its edit, and how the error begins.
CHANGED = {
    "KDA": (
        "kimi_linear",
        ("KimiLinearDeltaAttention", "beta = torch.sigmoid", "beta = 1.01 * torch.sigmoid"),
        r"KimiLinearDeltaAttention has changed \(in KimiLinearDeltaAttention.forward\): in a padded batch",
    ),
    "a submodule that gattn does not call": (
        "kimi_linear",
        ("KimiLinearForgetGate", "torch.exp(A_log)", "torch.exp(-A_log)"),
        r"KimiLinearDeltaAttention has changed \(in KimiLinearForgetGate.forward\)",
    ),
    "the gated delta rule": (
        "olmo_hybrid",
        ("OlmoHybridGatedDeltaNet", "beta * 2.0", "beta * 1.9"),
        r"OlmoHybridGatedDeltaNet has changed \(in OlmoHybridGatedDeltaNet.forward\): in a padded batch",
    ),
    "its norm, which gattn does not call": (
        "qwen3_5",
        ("Qwen3_5RMSNormGated", "self.weight * hidden", "(1 + self.weight) * hidden"),
        r"Qwen3_5GatedDeltaNet has changed \(in Qwen3_5RMSNormGated.forward\)",
    ),
    "the order of a fused projection": (
        "qwen3_next",
        ("Qwen3NextGatedDeltaNet", "b, a = torch.split", "a, b = torch.split"),
        r"Qwen3NextGatedDeltaNet has changed \(in Qwen3NextGatedDeltaNet.fix_query_key_value_ordering\)",
    ),
    "n-grams that cross documents": (
        "qwen4_moe",
        ("Qwen4MoeTextNGramEmbedding", "kwargs.get('seq_idx')", "kwargs.get('sequence_ids')"),
        "Qwen4MoeText.* has changed in what it is built with or given: in a packed batch",
    ),
    "a hook, only in decoding": (
        "glm5_next",
        ("recurrent_kimi_delta_attention", "(v_i - kv_mem)", "(v_i + kv_mem)"),
        r"Glm5NextTextLinearAttention has changed \(in recurrent_kimi_delta_attention\): in decoding",
    ),
    "a hyper-connection": (
        "deepseek_v4",
        ("DeepseekV4HyperConnection", "self.hc_sinkhorn_iters - 1", "self.hc_sinkhorn_iters"),
        "DeepseekV4HyperConnection has changed",
    ),
    "a head's epsilon": ("hy_v4_vl", ("HYV4VLHyperHead", " + self.eps", ""), "HYV4VLHyperHead has changed"),
    "a decoder layer": (
        "deepseek_v4",
        ("DeepseekV4DecoderLayer", "comb.to(dtype).transpose(-1, -2)", "comb.to(dtype)"),
        "DeepseekV4DecoderLayer has changed",
    ),
    "an indexer": ("dots3_note", ("Dots3NoteTextIndexer", "F.relu", "F.silu"), "Dots3NoteTextIndexer has changed"),
    "an indexer's helper": (
        "glm_moe_dsa",
        ("select_indexer_tokens", "candidates >= query_counts", "candidates + 1 >= query_counts.clamp_min(2)"),
        r"GlmMoeDsaIndexer has changed \(in select_indexer_tokens\)",
    ),
    "a compressor": (
        "deepseek_v4",
        ("DeepseekV4Compressor", "kv = self.kv_norm(kv)", "kv = -self.kv_norm(kv)"),
        "DeepseekV4Compressor has changed",
    ),
    "an attention, only in decoding": (
        *in_v32_attention("if seq_length == 1:\n    attn_output = 1.01 * attn_output"),
        "DeepseekV32Attention has changed .*: in decoding",
    ),
    "only a gradient": (
        "axk2",
        ("AXK2Attention", "self.expand_kv(k_pass, k_rot)", "self.expand_kv(k_pass, k_rot.detach())"),
        "AXK2Attention has changed .* its gradient for",
    ),
    "what a layer is given": (
        "deepseek_v32",
        ("DeepseekV32RotaryEmbedding", "(freqs, freqs)", "(freqs, -freqs)"),
        "DeepseekV32Indexer has changed in what it is built with or given",
    ),
    "a renamed weight": (
        "mistral_large4",
        ("MistralLarge4TextIndexer", "self.wk", "self.k_proj"),
        "MistralLarge4TextIndexer has changed .* raises AttributeError",
    ),
    "a renamed method": (
        "deepseek_v32",
        ("DeepseekV32Attention", "expand_kv", "expand"),
        "DeepseekV32Attention has changed: it lacks .*expand_kv",
    ),
    "a new parameter": (
        "hy_v4",
        ("HYV4HyperHead", "x: torch.Tensor", "x: torch.Tensor, mask=None"),
        r"HYV4HyperHead has changed: its forward takes \(x, mask=None\), and gattn's layer \(x\)",
    ),
    "a stock model that fails": (
        *in_v32_attention("attn_output = attn_output[:, :, 1:]"),
        "DeepseekV32Attention has changed .* can't be run",
    ),
}
# Each gives the probe the stock results.
UNSEEN = {
    "a branch for long inputs": (
        "if seq_length > self.config.max_position_embeddings:\n    attn_output *= 2",
        "a cond",
    ),
    "a branch for short inputs": (
        "if seq_length < self.config.max_position_embeddings:\n    attn_output += 0",
        "a cond",
    ),
    "a branch in an expression": ("attn_output = attn_output * (2 if attn_output.is_cuda else 1)", "a condition"),
    "half of a condition": (
        "if cache is None or attn_output.is_cuda:\n    attn_output = 1 * attn_output",
        "a condition",
    ),
    "a clamp": ("attn_output = attn_output.clamp(max=self.hidden_size)", "a clamp"),
    "a scale that steps with the position": (
        "attn_output = attn_output * (1 + torch.floor(position_ids / self.config.max_position_embeddings))[..., None]",
        "a floor",
    ),
    "a scale past a length": (
        "attn_output = attn_output * max(1, seq_length / self.config.max_position_embeddings)",
        "a max",
    ),
    "a choice by position": (
        "attn_output = torch.where(position_ids[..., None] < self.config.max_position_embeddings, attn_output, 0)",
        "a comparison",
    ),
    "a mask as a factor": (
        "attn_output = attn_output * (position_ids[..., None] < self.config.max_position_embeddings)",
        "a comparison",
    ),
    "a quotient": (
        "attn_output = attn_output + seq_length // self.config.max_position_embeddings",
        "a rounded division",
    ),
    "a slice": ("attn_output[:, self.config.max_position_embeddings :] = 0", "a slice"),
    "a small constant": ("attn_output = attn_output + 1e-07", "a constant, 1e-07"),
    "a keyword": ("attn_output = attn_output * kwargs.get('head_scale', 1)", "a use of keywords"),
}
CHANGED |= {
    name: (*in_v32_attention(new), f"DeepseekV32Attention has changed, and can't be shown to agree: .* has {what}")
    for name, (new, what) in UNSEEN.items()
}
CHANGED["inside an old branch that is not taken"] = (
    "deepseek_v32",
    ("select_topk_indices", "descending=True", "descending=False"),
    "DeepseekV32Indexer has changed, and .* select_topk_indices, at line .* a branch that the probe never takes",
)


@each(CHANGED)
def test_a_release_that_differs_is_refused_by_class_and_nothing_changes(case, edited_model):
    model = edited_model(*case[:2])
    stock = snapshot(model)
    with pytest.raises(RuntimeError, match=f"(?s)^{case[2]}.*{REMEDIES}"):
        gattn.kernelize(model)
    assert snapshot(model) == stock


def test_other_models_and_other_families_are_still_supported(edited_model, probes):
    model = edited_model(*CHANGED["a hyper-connection"][:2])
    assert gattn.kernelize(tiny_model("hy_v4")) and not probes
    assert gattn.kernelize(model, families=["dsa"]) and probes == ["dsa"]


def test_a_renamed_class_is_not_left_stock_in_silence(edited_model):
    users = ("AXK2Attention", "AXK2DecoderLayer", "AXK2PreTrainedModel")
    model = edited_model("axk2", *((part, "AXK2Attention", "AXK2SparseAttention") for part in users))
    with pytest.raises(RuntimeError, match="^AXK2Attention has changed: transformers has no class of that name"):
        gattn.kernelize(model)


def test_a_new_weight_shows_though_it_starts_as_zero(edited_model):
    weight = before("self.is_causal = True", "self.shift = nn.Parameter(torch.zeros(1))")
    name, edit = in_v32_attention("attn_output = attn_output + self.shift")
    with pytest.raises(RuntimeError, match="^DeepseekV32Attention has changed .* output is off"):
        gattn.kernelize(edited_model(name, edit, ("DeepseekV32Attention", *weight)))


@pytest.mark.parametrize("whole", [True, False], ids=["model", "submodule with no config"])
@pytest.mark.parametrize("gain", [1.0, 1.5])
def test_a_new_option_counts_as_this_model_sets_it(gain, whole, edited_model):
    option = before("self.layer_idx = layer_idx", "self.gain = getattr(config, 'gain', 1.0)")
    edits = [option, before(KDA_OUTPUT, "output = output * self.gain")]
    model = edited_model("kimi_linear", *(("KimiLinearDeltaAttention", *edit) for edit in edits), gain=gain)
    with contextlib.nullcontext() if gain == 1 else pytest.raises(RuntimeError, match="^KimiLinearDeltaAttention has"):
        assert gattn.kernelize(model if whole else model.model.layers[0])


NEW_HOOK_PARAMETER = ("kimi_linear", ("causal_conv1d_fn", "**kwargs", "stride=1, **kwargs"), "KimiLinearDeltaAttention")


@each({name: CHANGED[name] for name in ("KDA", "a new parameter")} | {"a hook's new parameter": NEW_HOOK_PARAMETER})
@torch.no_grad()
def test_strict_false_warns_and_swaps(case, edited_model, calls):
    model = edited_model(*case[:2])
    with pytest.warns(UserWarning, match=f"^{case[2]}.*results may be wrong") as caught:
        assert gattn.kernelize(model, strict=False)
    assert [warning.filename for warning in caught] == [__file__]
    calls.clear()
    model(tokens(1, 2))
    assert calls.keys() & {"chunk_kda", "hc_head"}


def test_strict_false_is_silent_where_the_layers_agree(unseen, recwarn):
    assert gattn.kernelize(tiny_model("axk2"), strict=False) and not recwarn


@pytest.mark.parametrize("patch", ["the same", "other results", "needs a GPU"])
def test_a_patched_helper_is_probed_if_it_can_be(patch, recorded_release, monkeypatch, probes):
    model, rotate = tiny_model("glm_moe_dsa"), modeling("glm_moe_dsa").apply_rotary_pos_emb_interleave

    @functools.wraps(rotate)
    def patched(q, k, cos, sin, **options):
        assert patch != "needs a GPU"
        return rotate(q, k, cos, -sin if patch == "other results" else sin, **options)

    monkeypatch.setattr(modeling("glm_moe_dsa"), rotate.__name__, patched)
    refusal = pytest.raises(RuntimeError, match=re.escape("GlmMoeDsaIndexer has changed (in test_a_patched"))
    with refusal if patch == "other results" else contextlib.nullcontext():
        gattn.kernelize(model)
    assert probes == ["dsa"]


def sharded(model):
    for part in (*model.model.layers, model):
        fully_shard(part)
    return model


@each(
    {
        "PEFT": lambda model: peft.get_peft_model(model, peft.LoraConfig(target_modules=["kv_b_proj"])),
        "FSDP2": sharded,
        "a layer": lambda model: model.model.layers[0],
        "a hyper-connection": lambda model: model.model.layers[0].attn_hc,
    }
)
@process_group()
def test_wrappers_and_submodules(case, unseen, probes):
    assert gattn.kernelize(case(tiny_model("hy_v4"))) and "hc" in probes


@contextlib.contextmanager
def setting(get, put, value):
    old = get()
    put(value)
    try:
        yield
    finally:
        put(old)


def process_state():
    return (
        torch.get_rng_state().tolist(),
        (torch.get_default_device(), torch.get_default_dtype(), torch.get_num_threads()),
        (torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), torch.backends.mkldnn.enabled),
        (list(warnings.filters), logging.Logger.handle, logging.Logger.warning_once, sys.gettrace()),
        (gattn.ops.utils.launch.INTERPRETED, gattn.ops.utils.launch.log_once.cache_info(), torch.cuda.is_initialized()),
        dict(kernels._internals.layer.globals._KERNEL_MAPPING.get()),
    )


@each(
    {
        "meta device": lambda: torch.device("meta"),
        "empty weights": accelerate.init_empty_weights,
        "inference mode": torch.inference_mode,
        "autocast": lambda: torch.autocast("cpu", torch.bfloat16),
        "default bf16": lambda: setting(torch.get_default_dtype, torch.set_default_dtype, torch.bfloat16),
        "bf16 matmuls": lambda: setting(
            torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "medium"
        ),
        "two threads": lambda: setting(torch.get_num_threads, torch.set_num_threads, 2),
        "warnings as errors": lambda: warnings.catch_warnings(action="error"),
    }
)
def test_the_probe_and_the_process_leave_each_other_alone(case, unseen, probes, capfd, caplog):
    model = tiny_model("bailing_hybrid")
    capfd.readouterr()
    with case():
        state = process_state()
        assert gattn.kernelize(model) and probes
        assert process_state() == state
    assert capfd.readouterr() == ("", "") and not caplog.records


def test_probes_from_two_threads_take_turns_and_mute_no_other_thread(caplog):
    isolated, first_began, second_began = (
        gattn.layers.agreement.isolation.isolated,
        threading.Event(),
        threading.Event(),
    )

    def first():
        first_began.set()
        logging.getLogger("gattn").error("from the probe")
        return second_began.wait(0.5)

    with setting(torch.get_default_dtype, torch.set_default_dtype, torch.bfloat16), ThreadPoolExecutor() as threads:
        state = process_state()
        overlapped = threads.submit(isolated, first)
        first_began.wait()
        logging.getLogger("gattn").error("from the user")
        isolated(second_began.set)
        assert not overlapped.result() and process_state() == state
    assert caplog.messages == ["from the user"]


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_the_twin_attends_as_the_model_does(attention):
    config = tiny_model("deepseek_v32", attn_implementation=attention).config
    assert twins.build_twin("deepseek_v32", config).config._attn_implementation == attention

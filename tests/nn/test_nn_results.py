"""What the `gattn.nn` layers compute, however the tokens reach them."""

import itertools
import os
import sys

import layer_ranks
import pytest
import torch
from layer_cases import KINDS, exact_results, layer_results, new_inputs, new_layer, results

from helpers.cases import BOUNDS, assert_all_close, assert_close, boundaries, poisoned_memory
from helpers.isolated import run
from helpers.support import DEVICE, ROOT, gattn

BOUND = BOUNDS[torch.float32][0]
UNUSUAL = {"conv_bias": True, "conv_size": 3, "norm_eps": 1e-2, "num_heads": 2, "num_v_heads": 4}
WIDE_VALUES = {"expand_v": 17}  # 272 channels a head, past the ops' 256
VARIANTS = [
    ("KimiDeltaAttention", UNUSUAL | {"allow_neg_eigval": True}),
    ("KimiDeltaAttention", {"lower_bound": -3.0, "safe_gate": True, "use_short_conv": False}),
    ("KimiDeltaAttention", WIDE_VALUES),
    ("GatedDeltaNet", UNUSUAL | {"allow_neg_eigval": True, "output_gate_activation": "sigmoid"}),
    ("GatedDeltaNet", {"use_gate": False, "use_short_conv": False, "norm_eps": 1e-2}),
    ("GatedDeltaNet", WIDE_VALUES),
    ("Comba", UNUSUAL),
    ("Comba", {"use_output_gate": False, "use_inner_decay": False, "conv_size": 1}),
    ("Comba", WIDE_VALUES | {"use_output_correction": False}),
]


def name_of(value):
    return ",".join(value) if isinstance(value, dict) else None


def rows(state, index):
    return gattn.nn.DeltaState(*(each[index] for each in state))


@pytest.mark.parametrize("kind", KINDS)
def test_outputs_and_gradients(kind):
    layer = new_layer(kind)
    x, state = new_inputs(layer, 1, 70)
    with poisoned_memory():
        found = layer_results(layer, x, state)
    assert_all_close(found, exact_results(layer, {}, x, state), torch.float32)


@pytest.mark.usefixtures("no_interpreter")
@pytest.mark.parametrize(("kind", "options"), VARIANTS, ids=name_of)
def test_options(kind, options):
    layer = new_layer(kind, **options)
    x, state = new_inputs(layer, 2, 11)
    expected = exact_results(layer, options, x, state)
    assert_all_close(layer_results(layer, x, state), expected, torch.float32)
    with torch.no_grad():
        y, after = layer(x, state)  # the decode kernels
    for name, found in {"y": y, **after._asdict()}.items():
        assert_close(found, expected[name], BOUND, name)


@pytest.mark.parametrize("kind", KINDS)
def test_wide_values_on_the_kernels(kind):
    layer = new_layer(kind, **WIDE_VALUES, num_v_heads=1)
    x, state = new_inputs(layer, 1, 3)
    expected = exact_results(layer, {}, x, state)
    for needs_gradients in (True, False):
        with torch.set_grad_enabled(needs_gradients):
            y, after = layer(x, state)
        assert_close(y, expected["y"], BOUND)
        assert_close(after.recurrent, expected["recurrent"], BOUND)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
def test_default_sizes(kind):
    """GatedDeltaNet's and Comba's have 512 value channels a head."""
    torch.manual_seed(0)
    layer = getattr(gattn.nn, kind)(device=DEVICE)
    x, state = new_inputs(layer, 1, 70)
    assert_all_close(layer_results(layer, x, state), exact_results(layer, {}, x, state), torch.float32)


@pytest.mark.usefixtures("no_interpreter")
@pytest.mark.parametrize("kind", KINDS)
def test_no_state_is_a_state_of_zeros(kind):
    layer = new_layer(kind)
    x, state = new_inputs(layer, 2, 9)
    expected = exact_results(layer, {}, x, [torch.zeros_like(each) for each in state])
    for needs_gradients in (True, False):
        with torch.set_grad_enabled(needs_gradients):
            (y, nothing), (_, after) = layer(x), layer(x, output_state=True)
        assert nothing is None
        for name, found in {"y": y, **after._asdict()}.items():
            assert_close(found, expected[name], BOUND, name)


@pytest.mark.usefixtures("no_interpreter")
@pytest.mark.parametrize("kind", KINDS)
def test_packed_equals_one_by_one(kind):
    layer, lengths = new_layer(kind), [2, 0, 9, 1]
    x, state = new_inputs(layer, 1, sum(lengths), len(lengths))

    def one_by_one(x, state):
        calls = [layer(tokens, rows(state, [n])) for n, tokens in enumerate(x.split(lengths, 1))]
        ys, states = zip(*calls, strict=True)
        return torch.cat(ys, 1), [torch.cat(each) for each in zip(*states, strict=True)]

    expected = results(one_by_one, dict(layer.named_parameters()), x, state)
    assert_all_close(layer_results(layer, x, state, cu_seqlens=boundaries(lengths)), expected, torch.float32)
    with torch.no_grad():
        y, after = layer(torch.cat([x, x[:, :2]], 1), state, cu_seqlens=boundaries(lengths))
    assert not y[:, -2:].any()  # these tokens are in no sequence
    for name, found in {"y": y[:, :-2], **after._asdict()}.items():
        assert_close(found, expected[name], BOUND, name)


@torch.no_grad()
@pytest.mark.parametrize("kind", KINDS)
def test_prefill_and_decode_equal_one_pass(kind):
    layer, cuts = new_layer(kind, num_v_heads=1), [0, 17, 18, 18, 21, 22]
    x, _ = new_inputs(layer, 2, cuts[-1])
    expected, expected_state = layer(x, output_state=True)
    state, ys = None, []
    for start, end in itertools.pairwise(cuts):
        given, copies = state, [each.clone() for each in state or ()]
        y, state = layer(x[:, start:end], state, output_state=state is None)
        assert all(torch.equal(*pair) for pair in zip(given or (), copies, strict=True))
        ys.append(y)
    assert_close(torch.cat(ys, 1), expected, BOUND)
    assert_close(state.recurrent, expected_state.recurrent, BOUND)
    assert_close(state.conv, expected_state.conv, BOUND)


@pytest.mark.usefixtures("no_interpreter")
@pytest.mark.parametrize("shape", [(0, 5), (2, 0)])
@pytest.mark.parametrize("kind", KINDS)
def test_empty_inputs(kind, shape):
    layer = new_layer(kind, **WIDE_VALUES)
    x, state = new_inputs(layer, *shape)
    for needs_gradients in (True, False):
        with torch.set_grad_enabled(needs_gradients):
            y, after = layer(x, state)
        assert y.shape == x.shape
        assert all(torch.equal(*pair) for pair in zip(after, state, strict=True))


@pytest.mark.usefixtures("no_interpreter")
def test_context_parallel_equals_one_process(tmp_path):
    import_path = os.pathsep.join([str(ROOT / "tests"), *filter(None, [os.environ.get("PYTHONPATH")])])
    run(sys.executable, layer_ranks.__file__, tmp_path, cwd=ROOT, env=os.environ | {"PYTHONPATH": import_path})
    by_rank = [torch.load(tmp_path / f"{rank}.pt") for rank in range(layer_ranks.RANKS)]
    for (kind, options), *shards in zip(layer_ranks.LAYERS, *by_rank, strict=True):
        expected = layer_results(*layer_ranks.whole_batch(kind, options), cu_seqlens=boundaries(layer_ranks.LENGTHS))
        found = {
            name: torch.cat(each, 1) if name in ("y", "dx", "inferred") else sum(each)
            for name in shards[0]
            for each in [[shard[name] for shard in shards]]
        }
        assert_all_close(found, expected | {"inferred": expected["y"]}, torch.float32)

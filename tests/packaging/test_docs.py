"""The manual's examples run, its links lead somewhere, and what it lists is what the package has.

A page's Python blocks run in order, as one script. With no GPU they get the reference, as a reader's do.
"""

import contextlib
import inspect
import os
import re
import string
import sys
import textwrap
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from helpers import oracle
from helpers.isolated import copy_project, run
from helpers.support import DEVICE, ROOT, gattn
from helpers.tiny_models import TOLERANCE, error, logits_one_by_one, process_group, tiny_model, tokens

PATHS = [ROOT / "README.md", ROOT / "card.md", *sorted((ROOT / "docs").glob("*.md"))]
PAGES = {str(path.relative_to(ROOT)): path.read_text() for path in PATHS}
BLOCK_OR_HEADING = re.compile(r"^ *```(?P<language>\w*)\n(?P<code>(?s:.*?))^ *```$|^#+ (?P<heading>.+)", re.MULTILINE)
BF16_BOUND = 6e-3


def examples(page, language):
    """The code under each heading. Blank lines keep each line at its number in the page, for tracebacks."""
    found, heading = {}, None
    for match in BLOCK_OR_HEADING.finditer(PAGES[page]):
        heading = match["heading"] or heading
        if match["language"] == language:
            before = found.get(heading, "")
            gap = PAGES[page].count("\n", 0, match.start("code")) - before.count("\n")
            found[heading] = before + "\n" * gap + textwrap.dedent(match["code"])
    return found


# By page and heading: what gives a section the names that its text takes for granted, yields, and checks the results.
AROUND = {}


def around(page, heading):
    def register(function):
        AROUND[page, heading] = contextlib.contextmanager(function)
        return function

    return register


def exact(function, *arguments, **options):
    def widen(x):
        return x.double() if torch.is_tensor(x) and x.is_floating_point() else x

    return function(*map(widen, arguments), **{name: widen(x) for name, x in options.items()})


@around("README.md", "gattn")
def readme(names):
    """A tiny checkpoint stands in for the released one, in a folder of its name."""
    checkpoint = names.folder / "Qwen" / "Qwen3.5-0.8B"
    tiny_model("qwen3_5", multimodal=True).save_pretrained(checkpoint)
    letters = Tokenizer(models.BPE({letter: token for token, letter in enumerate(string.ascii_letters)}, merges=[]))
    PreTrainedTokenizerFast(tokenizer_object=letters).save_pretrained(checkpoint)
    with contextlib.chdir(names.folder):
        yield
    assert names.o.shape == names.v.shape and names.state.shape == (1, 8, 128, 128)
    assert names.calls["chunk_gated_delta_rule"] == 1


@around("card.md", "In a transformers model")
@around("docs/dsa-models.md", "Training the indexers")
def indexer_training(names):
    names.model, names.batch = tiny_model("deepseek_v32"), {"input_ids": tokens(1, 9), "labels": tokens(1, 9)}
    if names.page != "card.md":
        names.gattn = gattn
        gattn.kernelize(names.model)
    yield
    assert len(names.losses) == 2
    assert all(x.grad.any() for name, x in names.model.named_parameters() if "indexer" in name)


@around("docs/kda.md", "`fused_recurrent_kda`")
def decode_step(names):
    yield
    inputs = names.q, names.k, names.v, names.g, names.beta
    o, state = exact(
        oracle.kda, *inputs, initial_state=names.state, output_final_state=True, use_qk_l2norm_in_kernel=True
    )
    assert error(names.o, o) < BF16_BOUND and error(names.pool[names.slots], state) < BF16_BOUND
    assert torch.equal(names.cache[..., -1].to(names.token), names.token[:, 0])


@around("docs/comba.md", "Comba")
def both_orders_of_comba(names):
    yield
    o, _ = exact(oracle.comba, names.q, names.k, names.v, names.p, names.g, names.beta, use_qk_l2norm_in_kernel=True)
    assert error(names.o, o) < BF16_BOUND and error(names.o_by_token, o) < BF16_BOUND


@around("docs/dsa.md", "`indexer_logits`")
def fp8_topk_indices(names):
    indices_in_bf16 = names.indices[-1]
    yield
    assert torch.isin(names.indices[-1], indices_in_bf16).float().mean() > 0.9  # half, by chance


@around("docs/context-parallelism.md", "The ops across GPUs")
def one_rank(names):
    with process_group():
        yield
    inputs = names.q, names.k, names.v, names.g, names.beta
    o, _ = exact(oracle.kda, *inputs, use_qk_l2norm_in_kernel=True, cu_seqlens=names.cu_seqlens)
    assert error(names.o, o) < BF16_BOUND


@around("docs/context-parallelism.md", "Summaries")
def summaries(names):
    yield
    inputs = names.q, names.k, names.v, names.g, names.beta
    _, state = exact(oracle.kda, *inputs, use_qk_l2norm_in_kernel=True, output_final_state=True)
    assert error(names.states[4], state) < BF16_BOUND


@around("docs/transformers.md", "gattn in transformers")
def from_a_checkpoint(names):
    names.checkpoint = names.folder
    tiny_model().save_pretrained(names.checkpoint)
    yield


@around("docs/transformers.md", "Hyper-connection layers")
def sharded_apart(names):
    kda_model, names.model = names.model, tiny_model("glm5_next")
    gattn.kernelize(names.model, families=["hc"])
    with process_group():
        yield
        for module, dtype in ((names.layer.ffn_hc, torch.float32), (names.layer, torch.bfloat16)):
            module.unshard()
            assert dtype in {x.dtype for x in module.parameters()}
        assert names.layer.ffn_hc.fn.dtype == torch.float32
    names.model = kda_model


@around("docs/transformers.md", "Packed batches")
def packed_batch(names):
    yield
    assert error(names.logits, logits_one_by_one(tiny_model(), names.batch["input_ids"], [3, 5])) < TOLERANCE


@around("docs/transformers.md", "Plain routes")
def kernels_mappings(names):
    names.model = tiny_model()
    yield
    names.calls.clear()
    x = torch.rand(1, 3, 2, 16, device=DEVICE)
    names.module(x, x, x, -x, x[..., 0])
    names.model(tokens(1, 3))
    assert names.calls == {"chunk_kda": 2, "causal_conv1d": 1}


@around("docs/migrating.md", "From FlashMLA")
def flash_mla(names):
    """There the sink scales the output of a softmax without it."""
    yield
    for i, length in enumerate(names.topk_length):
        keys = names.kv[names.indices[i, 0, :length], 0].double()
        scores = names.sm_scale * names.q[i].double() @ keys.T
        share = (scores.logsumexp(1) - names.attn_sink).sigmoid()
        assert error(names.out[i], share[:, None] * scores.softmax(1) @ keys[:, :512]) < BF16_BOUND
        assert error(names.lse[i], scores.logsumexp(1).logaddexp(names.attn_sink.double())) < TOLERANCE


@around("docs/migrating.md", "From DeepGEMM")
def deep_gemm(names):
    yield
    keys = names.k.double() * names.k_scale[:, None]
    scores = (names.weights[..., None] * (names.q.flatten(0, 1).double() @ keys.T).relu()).sum(1)
    for i, length in enumerate(names.context_lens.flatten()):
        assert error(names.logits[i, : 249 + i], scores[i, : 249 + i]) < BF16_BOUND
        in_page_order = scores[i].view(-1, names.page)[names.block_table[i // 4]].flatten()
        assert error(names.paged_logits[i, :length], in_page_order[:length]) < BF16_BOUND
        assert names.paged_logits[i, length:].isneginf().all()


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page, "python")])
def test_python_examples(page, calls, no_interpreter, own_mapping, monkeypatch, tmp_path):
    if "quantize_fp8(" in PAGES[page] and DEVICE == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs fp8")
    monkeypatch.setitem(sys.modules, "gattn", gattn)
    torch.manual_seed(0)
    names = SimpleNamespace(__name__="example", page=page, calls=calls, folder=tmp_path)
    for heading, code in examples(page, "python").items():
        with AROUND.get((page, heading), contextlib.nullcontext)(names):
            exec(compile(code, ROOT / page, "exec"), vars(names))
        assert not [name for name, x in vars(names).items() if torch.is_tensor(x) and x.float().isnan().any()]


def test_every_check_has_its_example():
    assert [(page, heading) for page, heading in AROUND if heading not in examples(page, "python")] == []


def test_the_commands_for_a_local_build(tmp_path):
    """test_demo.py and test_wheel.py run the README's. Those for publishing need Nix and the Hub."""
    commands, project = examples("docs/publishing.md", "bash")["Use a local build"], copy_project(tmp_path / "project")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    printed = run("bash", "-ec", commands, cwd=project, env=os.environ | {"PATH": path, "HF_HUB_OFFLINE": "1"})
    assert f"{project}/build/torch-cuda/__init__.py" in printed


def anchors(page):
    headings = filter(None, (match["heading"] for match in BLOCK_OR_HEADING.finditer(page.read_text())))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_links(page):
    prose = BLOCK_OR_HEADING.sub("", PAGES[page])
    for name, anchor in re.findall(r"\]\((?!https:)([^)#\s]*)#?([^)\s]*)\)", prose):
        target = (ROOT / page).parent / name if name else ROOT / page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"


def test_every_function_and_page_is_listed():
    functions = [name for name in gattn.__all__ if inspect.isfunction(getattr(gattn, name))]
    reference = "".join(text for page, text in PAGES.items() if page.startswith("docs/"))
    for text in (PAGES["card.md"], reference):
        assert [name for name in functions if not re.search(rf"`(gattn\.)?{name}\b|gattn\.{name}\(", text)] == []
    assert [page for page in PAGES if page.startswith("docs/") and f"({page})" not in PAGES["README.md"]] == []


def test_quoted_signatures():
    """Those that show their keyword-only part claim to be whole."""
    quoted = re.findall(r"`(?:gattn\.)?(\w+)(\([^`]*\*,[^`]*\))`", "".join(PAGES.values()))
    assert len(quoted) >= 8
    for name, parameters in quoted:
        shown = inspect.signature(eval(f"lambda {' '.join(parameters[1:-1].split())}: None")).parameters
        real = inspect.signature(getattr(gattn, name)).parameters
        assert list(shown.values()) == [each.replace(annotation=each.empty) for each in real.values()], name


@pytest.mark.parametrize("page", ["README.md", "card.md"])
def test_the_tables_of_models(page):
    for family, title in {"dsa": "DSA", "kda": "KDA", "hc": "Hyper-connections"}.items():
        listed = re.findall(r"`(\w+)`", re.search(rf"^\| {title} \|.*", PAGES[page], re.MULTILINE)[0])
        assert set(listed) == {rule.model_type for rule in gattn.layers.models.RULES if rule.family == family}

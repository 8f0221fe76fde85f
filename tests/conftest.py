"""Options, markers, collection and the sweep's counts. The Nix build would not see them in pyproject.toml."""

import collections
import contextlib
import gc
import os

import kernels
import pytest
import torch
from filelock import FileLock

from helpers.cases import poisoned_memory
from helpers.support import DEVICE, forget_plans, gattn


def seed_range(text):
    first, stop = map(int, text.split(":"))
    return range(first, stop)


def pytest_addoption(parser):
    group = parser.getgroup("gattn")
    group.addoption("--gpu", action="store_true", help="fail unless the kernels run on a GPU")
    group.addoption(
        "--emulate-gluon",
        action="store_true",
        help="with no GPU, run Gluon kernels in the interpreter. For test_fused*.py and test_dsa_hopper_*.py",
    )
    group.addoption(
        "--seeds",
        type=seed_range,
        default="0:16" if DEVICE == "cuda" else "0:2",
        metavar="FIRST:STOP",
        help="the seeds of test_sweep.py (default: %(default)s)",
    )
    group.addoption(
        "--triton",
        action="append",
        default=[],
        metavar="RELEASE",
        help="have test_compile.py also install this release of Triton, and compile every kernel with it",
    )
    group.addoption(
        "--transformers",
        action="append",
        default=[],
        metavar="RELEASE",
        help="have test_releases.py also install this release of transformers, and test the models with it",
    )
    group.addoption(
        "--refused-transformers",
        action="append",
        default=[],
        metavar="RELEASE",
        help="have test_releases.py install this release of transformers, and see every model refused",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a CUDA GPU, and is skipped without one")
    config.addinivalue_line("markers", "large: needs most of an 80 GB GPU's memory, and so runs one at a time")
    config.addinivalue_line("markers", "thorough: a slow variant of other tests, so CI leaves it out")
    config.addinivalue_line("markers", "early: takes a minute or more, so a worker runs it before its other tests")
    config.addinivalue_line("markers", "kernels_only: under `each_path`, a test of launches or copies")
    config.addinivalue_line("markers", "kernels_ci: the quick subset that kernel-builder runs")
    if DEVICE == "cpu" and os.environ["TRITON_INTERPRET"] != "1":
        raise pytest.UsageError("Without a GPU the kernels run only in the interpreter: unset TRITON_INTERPRET")
    if config.option.gpu and (DEVICE != "cuda" or gattn.ops.utils.launch.INTERPRETED):
        raise pytest.UsageError("These tests need a CUDA GPU that torch can see, and TRITON_INTERPRET unset")
    if config.option.emulate_gluon:
        emulate_gluon()
    # Inherited by xdist's workers, which already fill the cores.
    os.environ.setdefault("OMP_NUM_THREADS", "1")


def emulate_gluon():
    """For the whole process."""
    from helpers import gluon_interpreter

    if DEVICE != "cpu":
        raise pytest.UsageError("--emulate-gluon needs the interpreter: hide the GPU with CUDA_VISIBLE_DEVICES=")
    gluon_interpreter.install()
    gattn.ops.utils.hopper.why_card_lacks_gluon = lambda: None


def pytest_ignore_collect(collection_path, config):
    """Under `-m kernels_ci`, don't import files with no such test: Nix has neither transformers nor tools/."""
    if config.option.markexpr == "kernels_ci" and collection_path.match("test_*.py"):
        return "mark.kernels_ci" not in collection_path.read_text() or None
    return None


def pytest_generate_tests(metafunc):
    needs_kernels = any(metafunc.definition.get_closest_marker(name) for name in ("gpu", "large", "kernels_only"))
    if "each_path" in metafunc.fixturenames and DEVICE == "cpu" and not needs_kernels:
        metafunc.parametrize("each_path", ["kernels", "reference"], indirect=True)


@pytest.hookimpl(trylast=True)  # after the markers have been chosen
def pytest_collection_modifyitems(items):
    """xdist gives each worker one run of the list. A long test that is left until the end leaves the others idle."""
    workers, count = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1")), len(items)
    early = [item for item in items if item.get_closest_marker("early")]
    items[:] = [item for item in items if item not in early]
    for worker in range(workers):
        start = count * worker // workers
        items[start:start] = early[worker::workers]


def pytest_collection_finish():
    """Otherwise the collector spends a tenth of the run on the libraries' objects."""
    if DEVICE == "cpu":
        gc.freeze()


def pytest_runtest_setup(item):
    if (item.get_closest_marker("gpu") or item.get_closest_marker("large")) and DEVICE != "cuda":
        pytest.skip("needs a CUDA GPU")


def pytest_terminal_summary(terminalreporter, config):
    """The sweep's counts. pytest's own last line has those of all the tests."""
    import triton  # not before support.py has chosen the interpreter

    counts = collections.defaultdict(collections.Counter)
    for outcome in ("passed", "failed"):
        for report in terminalreporter.getreports(outcome):
            properties = getattr(report, "user_properties", [])  # a failed collection has none
            if family := dict(properties).get("sweep family"):
                for row in (family, "All"):
                    counts[row].update({outcome: 1, "calls": [name for name, _ in properties].count("sweep call")})
    if not counts:
        return
    seeds, device = config.option.seeds, torch.cuda.get_device_name() if DEVICE == "cuda" else "the interpreter"
    terminalreporter.section("random sweep")
    terminalreporter.line(
        f"Seeds {seeds.start}:{seeds.stop} on {device}, with torch {torch.__version__} and Triton {triton.__version__}"
    )
    for row in [*sorted(counts.keys() - {"All"}), "All"]:
        passed, failed, calls = (counts[row][name] for name in ("passed", "failed", "calls"))
        terminalreporter.line(f"{row:18}{passed:5} draws passed{failed:5} failed{calls:6} calls matched the oracle")


@pytest.fixture(autouse=True)
def share_gpu_memory(request, tmp_path_factory):
    """xdist's workers share the card: large tests take turns, and every test gives back what it cached."""
    with contextlib.ExitStack() as stack:
        if request.node.get_closest_marker("large"):
            if torch.cuda.mem_get_info()[1] < 75 * 2**30:
                pytest.skip("needs a GPU with 80 GB")
            stack.enter_context(FileLock(tmp_path_factory.getbasetemp().parent / "large.lock"))
        yield
        torch.cuda.empty_cache()


@pytest.fixture(autouse=True)
def no_earlier_replays():
    """They would launch what an earlier test's patches chose."""
    forget_plans()


@pytest.fixture
def no_interpreter(monkeypatch):
    """CPU tensors get the PyTorch reference, as they do for users."""
    monkeypatch.setattr(gattn.ops.utils.launch, "INTERPRETED", False)
    forget_plans()  # they would launch the kernels without asking


@pytest.fixture
def each_path(request):
    """With no GPU, a test runs twice: on the kernels in the interpreter, and on the PyTorch reference."""
    if getattr(request, "param", None) == "reference":
        request.getfixturevalue("no_interpreter")


@pytest.fixture
def short_segments(monkeypatch):
    """A sequence of over three chunks is cut, rather than one of over 48."""
    monkeypatch.setattr(gattn.ops.common.segments, "MIN_SEGMENT_CHUNKS", 1)


@pytest.fixture
def deterministic():
    """Gradients that are summed with atomics repeat their bits."""
    with poisoned_memory():
        yield


@pytest.fixture
def batch_invariant():
    gattn.set_batch_invariant(True)
    yield
    gattn.set_batch_invariant(False)


@pytest.fixture
def own_mapping():
    with kernels.use_kernel_mapping({}, inherit_mapping=False):
        yield


@pytest.fixture
def calls(monkeypatch):
    from helpers.tiny_models import count_op_calls  # it needs transformers, which Nix lacks

    return count_op_calls(monkeypatch)


@pytest.fixture
def only_flas_own_kernels(monkeypatch):
    """fla would hand some calls to these libraries, where they are installed."""
    for peer in ("FLA_FLASH_KDA", "FLA_FLASH_QLA", "FLA_TILELANG"):
        monkeypatch.setenv(peer, "0")


@pytest.fixture
def rank_1_of_2():
    from helpers.ranks import pretending

    with pretending(1, 2):
        yield

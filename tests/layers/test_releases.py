"""Real releases of transformers. pip installs those that `--transformers` and `--refused-transformers` name."""

import sys

import pytest
import transformers

from helpers.isolated import run
from helpers.support import ROOT, gattn
from helpers.tiny_models import CONFIGS, GDN_MODELS
from record_transformers import install, installed_fingerprints

tested = gattn.layers.agreement.tested

# For every model type: results, gradients, padding, packing, caches and generation.
MODEL_TESTS = [
    "layers/test_releases.py::test_the_installed_release_is_recorded",
    "layers/test_agreement.py::test_the_probe_accepts_each_model_at_its_real_size",
    "layers/test_layers.py",
    "layers/test_models.py",
    "layers/test_gdn_models.py",
    "layers/test_hc_models.py",
    "layers/test_dsa_models.py",
    "layers/test_multimodal_models.py",
    "layers/test_indexer_losses.py::test_the_losses_and_their_gradients",
]
PRINT_REFUSALS = """
import pytest, transformers
from helpers.support import gattn
from helpers.tiny_models import CONFIGS, snapshot, tiny_model

print(transformers.__version__)
for name in CONFIGS:
    if not hasattr(transformers.models, name):
        print("absent")
        continue
    before = snapshot(model := tiny_model(name))
    print(pytest.raises(RuntimeError, gattn.kernelize, model).value)
    assert snapshot(model) == before
    with pytest.warns(UserWarning, match="has changed"):
        assert gattn.kernelize(model, strict=False)
"""


def pytest_generate_tests(metafunc):
    options = metafunc.config.option
    for name, releases in {"supported": options.transformers, "refused": options.refused_transformers}.items():
        if name in metafunc.fixturenames:
            metafunc.parametrize(name, releases)


def test_the_installed_release_is_recorded():
    """If not, see the end of docs/transformers.md."""
    assert transformers.__version__ in tested.RELEASES
    for model_type, fingerprints in installed_fingerprints(gattn).items():
        assert fingerprints <= set(tested.FINGERPRINTS[model_type].split()), model_type


@pytest.mark.early
def test_the_models_under_another_release(supported, tmp_path):
    place = {"cwd": ROOT / "tests", "env": install(supported, tmp_path)}
    assert (
        run(sys.executable, "-c", "import transformers; print(transformers.__version__)", **place).strip() == supported
    )
    run(sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "-m", "not thorough", *MODEL_TESTS, **place)


def test_every_model_is_refused_by_the_name_of_a_class(refused, tmp_path):
    printed = run(sys.executable, "-c", PRINT_REFUSALS, cwd=ROOT / "tests", env=install(refused, tmp_path))
    version, *refusals = printed.splitlines()
    assert version == refused
    for model_type, refusal in zip(CONFIGS, refusals, strict=True):
        if refusal == "absent":
            assert model_type in GDN_MODELS
            continue
        classes = [rule.class_name for rule in gattn.layers.models.RULES if rule.model_type == model_type]
        assert refusal.partition(" has changed")[0] in classes
        assert 'pip install "transformers[kernels]==' in refusal

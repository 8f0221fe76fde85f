"""tools/build.py writes what kernel-builder would."""

import json
import re
from pathlib import Path

import kernels
import pytest
import torch
from kernels._rust import Digest, Metadata

from build import build
from helpers.isolated import copy_project
from helpers.support import REPO_ID, VERSION, gattn


@pytest.fixture
def project(tmp_path):
    return copy_project(tmp_path / "project")


def read_metadata(variant):
    return Metadata.read_from_file(variant / "metadata.json")


def test_build_holds_the_python_source_and_its_digest(project):
    source = project / "torch-ext/gattn"
    (source / "notes.txt").touch()
    variant = build(project / "build", project)

    assert variant == project / "build/torch-cuda"
    python_files = {str(path.relative_to(source)) for path in source.rglob("*") if path.suffix in (".py", ".pyi")}
    built_files = {str(path.relative_to(variant)) for path in variant.rglob("*") if path.is_file()}
    assert built_files == python_files | {"_ops.py", "metadata.json"}
    digest = read_metadata(variant).digest
    assert digest.files == Digest.hash_variant(digest.algorithm, variant).files


def test_metadata_has_the_builders_oldest_kernels_release():
    assert str(read_metadata(Path(gattn.__file__).parent).kernels_minver) == "0.14.0"


@pytest.mark.parametrize(
    ("line", "backend"),
    [
        ('cuda_capabilities = ["9.0", "10.0+PTX"]', {"type": "cuda", "archs": ["9.0", "10.0+PTX"]}),
        ("", {"type": "cuda"}),
    ],
)
def test_metadata_has_the_cards_of_build_toml(project, line, backend):
    config = project / "build.toml"
    config.write_text(re.sub(r"(?m)^cuda_capabilities = .*", line, config.read_text()))
    variant = build(project / "build", project)
    assert json.loads((variant / "metadata.json").read_text())["backend"] == backend


def load_on_card(capability):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.version, "cuda", torch.version.cuda or "13.0")
        patch.setattr(torch.cuda, "is_available", lambda: True)
        patch.setattr(torch.cuda, "get_device_capability", lambda device=None: capability)
        return kernels.get_kernel(REPO_ID, version=VERSION, trust_remote_code=True)


@pytest.mark.parametrize("capability", [(8, 0), (8, 6), (8, 9), (9, 0), (10, 0), (12, 0)], ids=str)
def test_kernels_loads_the_build_from_ampere_on(capability):
    assert load_on_card(capability).__file__ == gattn.__file__


def test_kernels_refuses_an_older_card():
    with pytest.raises(RuntimeError, match=r"capability 7\.5 .* 8\.0\+PTX"):
        load_on_card((7, 5))


def test_rebuild_follows_the_source(project):
    original_id = read_metadata(build(project / "build", project)).id
    added = project / "torch-ext/gattn/added.py"
    added.touch()
    assert read_metadata(build(project / "build", project)).id != original_id

    added.unlink()
    variant = build(project / "build", project)
    assert read_metadata(variant).id == original_id
    assert not (variant / added.name).exists()


def test_bad_build_toml_is_refused_and_the_last_build_kept(project):
    variant = build(project / "build", project)
    config = project / "build.toml"
    config.write_text(config.read_text().replace('"cuda"', '"abacus"'))
    with pytest.raises(ValueError, match="abacus"):
        build(project / "build", project)
    assert (variant / "metadata.json").exists()

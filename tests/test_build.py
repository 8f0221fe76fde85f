"""tools/build.py writes what kernel-builder would."""

import pytest
from kernels._rust import Digest, Metadata

from build import build
from isolated import copy_project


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

"""tools/retarget.py moves the project to a publisher's own repo id."""

import subprocess
import sys
import tomllib

import pytest

from helpers.isolated import copy_project, run
from helpers.support import REPO_ID

NEW_ID = "some-lab" + "/kernels-0.5"  # In two parts, or retargeting back from it would rewrite this line.


@pytest.fixture
def project(tmp_path):
    return copy_project(tmp_path / "project")


def contents(project):
    return {str(path.relative_to(project)): path.read_bytes() for path in project.rglob("*") if path.is_file()}


def test_every_mention_changes_and_nothing_else(project):
    before = contents(project)
    reported = run(sys.executable, "tools/retarget.py", NEW_ID, cwd=project).split()
    after = contents(project)
    assert tomllib.loads(after["build.toml"].decode())["general"]["hub"]["repo-id"] == NEW_ID
    assert [name for name, content in after.items() if REPO_ID.encode() in content] == []
    assert set(reported) == {name for name in before if before[name] != after[name]}

    run(sys.executable, "tools/retarget.py", REPO_ID, cwd=project)
    assert contents(project) == before


def test_longer_names_are_left_alone(project):
    page = project / "page.md"
    page.write_text(f"my-{REPO_ID} {REPO_ID}-next `{REPO_ID}`, {REPO_ID}.")
    run(sys.executable, "tools/retarget.py", NEW_ID, cwd=project)
    assert page.read_text() == f"my-{REPO_ID} {REPO_ID}-next `{NEW_ID}`, {NEW_ID}."


@pytest.mark.parametrize("bad_id", ["gattn", "a/b/c", "my lab/gattn", 'lab/gattn"', "lab/"])
def test_bad_id_is_refused_and_nothing_changes(project, bad_id):
    before = contents(project)
    result = subprocess.run([sys.executable, "tools/retarget.py", bad_id], cwd=project, capture_output=True, text=True)
    assert result.returncode == 2
    assert "expected OWNER/NAME" in result.stderr and repr(bad_id) in result.stderr
    assert contents(project) == before

"""The real `kernels` library loads the build, from a folder and from a Hub, and its kernels run."""

from pathlib import Path

import kernels
import pytest

from helpers.isolated import run_as_user
from helpers.smoke import check_chunk_kda
from helpers.stand_in_hub import stand_in_hub
from helpers.support import DEVICE, REPO_ID, VERSION, gattn


@pytest.mark.kernels_ci
def test_local_kernels():
    metadata = next(loaded.metadata for loaded in kernels.get_loaded_kernels() if loaded.module is gattn)
    assert (metadata.name.python_name, metadata.version) == ("gattn", VERSION)
    check_chunk_kda(gattn, DEVICE)


def test_hub_download_then_offline_cache(tmp_path):
    script = f"""
        from unittest.mock import patch
        import kernels, torch

        # `kernels` offers the torch-cuda variant only to a CUDA build of torch.
        with patch("torch.version.cuda", torch.version.cuda or "13.0"):
            gattn = kernels.get_kernel({REPO_ID!r}, version={VERSION}, trust_remote_code=True)
        check_chunk_kda(gattn, DEVICE)
        print(gattn.__file__)
    """
    with stand_in_hub(REPO_ID, VERSION, Path(gattn.__file__).parent) as address:
        downloaded = run_as_user(script, cwd=tmp_path, HF_ENDPOINT=address, no_proxy="127.0.0.1")
        cached = run_as_user(script, cwd=tmp_path, HF_ENDPOINT=address, HF_HUB_OFFLINE="1")
    assert Path(downloaded.strip()).is_relative_to(tmp_path / "hf-home")
    assert cached == downloaded

import pytest
import torch


@pytest.fixture(autouse=True, scope="session")
def gpu():
    """These tests run only when asked for, so a skip would pass for a check."""
    assert torch.cuda.is_available(), "make test-cuda needs an NVIDIA GPU and a CUDA build of torch"

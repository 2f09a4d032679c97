"""What a GPU would meet, as far as it can be staged without one."""

import pytest
import torch

from iclprobe import InputError, wrap
from iclprobe.trained_models.base.devices import resolve_device


def test_a_card_that_torch_has_no_kernels_for_is_refused(monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available\nSearch for it")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "ones", fail)
    with pytest.raises(InputError, match=r"no kernel image is available\); install a build"):
        resolve_device("cuda")


@pytest.mark.lens
def test_a_model_on_several_devices_is_refused(random_model):
    model = random_model()
    hooked = model.hooked()
    for weight in hooked.blocks[1].modules():
        weight._apply(lambda tensor: tensor.to("meta"), recurse=False)
    with pytest.raises(InputError, match="spread over cpu and meta"):
        wrap(hooked, model.task)


@pytest.mark.lens
def test_a_copy_is_checked_without_tf32_and_the_setting_comes_back(random_model):
    model, matmul, seen = random_model(), torch.backends.cuda.matmul, set()
    hooked, before = model.hooked(), matmul.fp32_precision
    matmul.fp32_precision = "tf32"
    try:
        wrap(hooked, model.task, forward=lambda x: seen.add(matmul.fp32_precision) or hooked(x))
        assert seen == {"ieee"} and matmul.fp32_precision == "tf32"
    finally:
        matmul.fp32_precision = before

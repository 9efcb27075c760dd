import torch

from rac_export.torch_engine import _true_float32


def test_tf32_is_off_during_a_launch_and_the_host_s_setting_returns():
    before = torch.backends.cudnn.conv.fp32_precision
    with _true_float32():
        assert torch.backends.cudnn.conv.fp32_precision == "ieee"
    assert torch.backends.cudnn.conv.fp32_precision == before != "ieee"

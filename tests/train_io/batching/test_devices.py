"""Whatever tensors a transform returns reach the device as `Tensor.to` would send them."""

import pytest
import torch

from tests.support.gpu import DEVICES
from train_io import Loader


class Boxes(torch.Tensor):
    pass


def unusual_tensors(batch):
    pixels = torch.arange(120.0).view(2, 3, 4, 5)
    return {
        "bfloat16": pixels.bfloat16(),
        "channels last": pixels.contiguous(memory_format=torch.channels_last),
        "every other": pixels[..., ::2],
        "expanded": torch.arange(3).expand(4, 3),
        "one value": torch.tensor(True),
        "empty": torch.empty(0, 4),
        "with a gradient": pixels.clone().requires_grad_(),
        "of a subclass": pixels.as_subclass(Boxes),
    }


@pytest.mark.parametrize("target", DEVICES)
def test_a_transforms_tensors_keep_their_values_types_and_layout(uneven, target):
    [batch] = Loader(uneven, 1003, transform=unusual_tensors, device=target)
    for name, tensor in unusual_tensors(None).items():
        expected, found = tensor.to(target), batch[name]
        assert (type(found), found.requires_grad) == (type(expected), expected.requires_grad), name
        torch.testing.assert_close(found, expected, rtol=0, atol=0, msg=name)
    assert batch["channels last"].is_contiguous(memory_format=torch.channels_last)

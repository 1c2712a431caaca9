"""A tensor as raw bytes, and back."""

import pytest
import torch

from lazyres._objects.tensors import tensor_bytes, tensor_from_bytes

pytestmark = [pytest.mark.versions, pytest.mark.quick]


@pytest.mark.parametrize(
    "tensor",
    [
        torch.arange(12.0).reshape(3, 4).T,
        torch.arange(12)[5::20],
        torch.tensor(2.5, dtype=torch.bfloat16),
        torch.tensor([True, False]),
        torch.tensor([1 + 2j]).conj(),
        torch.empty(0, 3),
        torch.ones(3, requires_grad=True),
    ],
)
def test_a_tensor_comes_back_from_its_bytes(tensor):
    data = bytearray(tensor_bytes(tensor).data)
    rebuilt = tensor_from_bytes(data, tensor.dtype, tensor.shape)
    assert len(data) == tensor.nbytes
    assert rebuilt.dtype == tensor.dtype
    assert torch.equal(rebuilt, tensor)

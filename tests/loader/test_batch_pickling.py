import threading

import pytest
import torch

import lazyres
from tests.support import epoch, loader, needs_fork, shown

pytestmark = [pytest.mark.versions, pytest.mark.quick]

TENSORS = [
    torch.tensor(7),
    torch.arange(12.0).reshape(3, 4)[1],
    torch.arange(12).reshape(3, 4).T,
    torch.arange(12).reshape(3, 4)[:1, 2],
    torch.tensor([True, False]),
    torch.ones(2, 3, dtype=torch.bfloat16),
    torch.tensor([1 + 2j]).conj(),
    torch.empty(0, 3),
    torch.ones(2, requires_grad=True),
    torch.eye(2).to_sparse(),
    torch.ones(1 << 18),
]


@needs_fork
def test_tensors_arrive_equal_and_large_ones_in_shared_memory():
    arrived = epoch(loader(TENSORS, kind=lazyres.DataLoader))
    torch.testing.assert_close(arrived, TENSORS, rtol=0, atol=0)
    assert [t.requires_grad for t in arrived] == [t.requires_grad for t in TENSORS]
    assert (arrived[0].is_shared(), arrived[-1].is_shared()) == (False, True)
    assert arrived[0].add_(1).resize_(9)[0] == 8


@needs_fork
def test_batch_that_cannot_be_pickled_is_an_error_and_not_a_hang():
    with pytest.raises(TypeError, match="cannot pickle") as arrived:
        epoch(loader([threading.Lock()], kind=lazyres.DataLoader))
    assert "A batch must be picklable" in shown(arrived.value)

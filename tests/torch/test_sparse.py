import copy
import io
from functools import partial

import pytest
import torch
from support import XLA, assert_close, assert_like_eager, every_mode, samples, twins
from torch import nn, optim

import torch_xlaplugin
from torch_xlaplugin.debug import metrics

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")


def matrix():
    """With an entry that comes twice, out of order."""
    indices = torch.tensor([[2, 0, 2, 1], [1, 3, 1, 0]])
    return torch.sparse_coo_tensor(indices, torch.randn(4), (3, 4))


def train(table, make, steps=3):
    torch.manual_seed(1)
    optimizer, compiles = make(table.parameters(), 0.1), []
    for _ in range(steps):
        optimizer.zero_grad()
        for _ in range(2):
            table(torch.randint(12, (4, 3)).to(table.weight.device)).sin().sum().backward()
        assert table.weight.grad.is_sparse
        optimizer.step()
        torch_xlaplugin.sync()
        compiles.append(samples("CompileTime"))
    return table.weight, compiles


@pytest.mark.parametrize(
    ("table", "make"),
    [
        (partial(nn.Embedding, padding_idx=3), optim.SGD),
        (nn.Embedding, partial(optim.SGD, momentum=0.9)),
        (nn.Embedding, optim.SparseAdam),
        (partial(nn.EmbeddingBag, padding_idx=3), optim.SparseAdam),
        (partial(nn.EmbeddingBag, mode="sum"), optim.Adagrad),
    ],
)
def test_training_keeps_one_shape_whichever_rows_repeat(table, make):
    host, device = twins(table(12, 4, sparse=True))
    weight, compiles = train(device, make, 5)
    assert_close(weight, train(host, make, 5)[0])
    assert (compiles[-1], metrics.executed_fallback_ops()) == (compiles[2], [])


@every_mode
def test_uneven_bags_with_weights():
    def program(table, index, offsets, gains):
        options = {"mode": "sum", "sparse": True, "include_last_offset": True}
        leaves = table.requires_grad_(), gains.requires_grad_()
        y = nn.functional.embedding_bag(index, table, offsets, per_sample_weights=gains, **options)
        return [grad.to_dense() for grad in torch.autograd.grad(y.square().sum(), leaves)]

    bags = torch.tensor([1, 4, 1, 0, 2]), torch.tensor([0, 3, 3, 5])
    assert_like_eager(program, torch.randn(6, 2), *bags, torch.rand(5))


@every_mode
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_sparse_times_dense_with_gradients(layout):
    def program(a, x):
        y = torch.sparse.mm(a.requires_grad_(), x.requires_grad_())
        of_a, of_x = torch.autograd.grad(y.square().sum(), (a, x))
        return (
            y,
            of_a.to_dense(),
            of_x,
            a.detach() @ x,
            torch.addmm(y, a.detach(), x, beta=2, alpha=3),
        )

    assert_like_eager(program, matrix().coalesce().to_sparse(layout=layout), torch.randn(4, 2))


@every_mode
def test_arithmetic_and_conversions():
    def program(a, dense):
        results = [
            a + a,
            a - a * 2,
            a / 3,
            -a,
            a * dense,
            a.t(),
            a**2,
            dense - a,
            dense.to_sparse(),
        ]
        results += [
            dense.sparse_mask(a.coalesce()),
            a.to_sparse_csr().to_sparse(),
            dense.to_sparse_csr(),
            a.clone().zero_(),
        ]
        merged = a.coalesce()
        dense = [x.to_dense() for x in results]
        return dense, merged.indices(), merged.values(), a.sum(), dense[0].t() @ a, a @ dense[0][0]

    assert_like_eager(program, matrix(), torch.randn(3, 4).relu())


def test_other_operators_run_on_the_cpu():
    a = matrix()
    assert_close(
        torch.sparse.softmax(a.to(XLA), 1).to_dense(), torch.sparse.softmax(a, 1).to_dense()
    )
    assert_close(a.coalesce().to(XLA).sin_().to_dense(), a.to_dense().sin())
    assert sorted(metrics.executed_fallback_ops()) == ["aten::_sparse_softmax", "aten::sin_"]


def test_printing_copying_and_saving():
    a, file = matrix(), io.BytesIO()
    moved = a.to(XLA)
    torch.save(moved, file)
    file.seek(0)
    for other in torch.load(file), copy.deepcopy(moved):
        assert other.device == XLA
        assert_close(other.to_dense(), a.to_dense())
    assert "nnz=4" in repr(moved)


def test_operands_that_do_not_fit():
    a = matrix().to(XLA)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        a @ torch.ones(3, 2, device=XLA)
    with pytest.raises(RuntimeError, match="same device"):
        a @ torch.ones(4, 2)

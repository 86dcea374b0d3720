import numpy as np
import pytest
import scipy.sparse
import torch

from gnnsparse import SparseTensor
from reference import assert_valid_pattern, create_edge_case_pattern, draw_exact, get_test_id

pytestmark = pytest.mark.filterwarnings("ignore:Sparse .* tensor support is in beta")
LAYOUTS = {
    torch.sparse_bsr: SparseTensor.to_torch_sparse_bsr_tensor,
    torch.sparse_bsc: SparseTensor.to_torch_sparse_bsc_tensor,
}


def build_weighted(device, dtype=torch.float32, heads=()):
    pattern = create_edge_case_pattern(device, 12, 30, long_row_length=9)
    return pattern.set_value(draw_exact((pattern.nnz(), *heads), dtype, device))


@pytest.mark.parametrize("layout", LAYOUTS, ids=get_test_id)
class TestTorch:
    @pytest.mark.parametrize(("dtype", "heads"), [(torch.bfloat16, ()), (torch.complex64, ()), (torch.float32, (2,))])
    @pytest.mark.parametrize("blocksize", [(1, 1), (2, 3), (4, 2), (12, 30)], ids=str)
    def test_round_trip(self, device, layout, blocksize, dtype, heads):
        adj = build_weighted(device, dtype, heads)
        native = LAYOUTS[layout](adj, blocksize)
        assert (native.layout, native.dtype, native.values().shape[1:3]) == (layout, dtype, blocksize)
        assert torch.equal(native.cpu().to_dense(), adj.to_dense().cpu())
        occupied = adj.set_value(None).to_dense().cpu().to_sparse(layout=layout, blocksize=blocksize)
        get_block_indices = torch.Tensor.col_indices if layout is torch.sparse_bsr else torch.Tensor.row_indices
        assert torch.equal(get_block_indices(native).cpu(), get_block_indices(occupied))

        restored = SparseTensor.from_torch_sparse_bsr_tensor(native)
        assert_valid_pattern(restored)
        assert restored.nnz() == native.values().shape[:3].numel() and torch.equal(restored.to_dense(), adj.to_dense())
        assert SparseTensor.from_torch_sparse_bsc_tensor(native, has_value=False) == restored.set_value(None)

    def test_round_trip_has_gradients(self, device, layout):
        adj, weights = build_weighted(device).requires_grad_(), draw_exact((12, 30), torch.float32, device)
        restored = SparseTensor.from_torch_sparse_bsr_tensor(LAYOUTS[layout](adj, (2, 3)))
        (restored.to_dense() * weights).sum().backward()
        assert torch.equal(adj.storage.value().grad, weights[adj.coo()[:2]])

    def test_round_trip_without_entries(self, device, layout):
        for shape in [(4, 2), (0, 2), (2, 0)]:
            empty = SparseTensor.from_dense(torch.zeros(shape, device=device))
            assert SparseTensor.from_torch_sparse_bsr_tensor(LAYOUTS[layout](empty, 2)) == empty

    @pytest.mark.parametrize("blocksize", [5, 0, (2, 7), (2, 2, 2)])
    def test_blocksize_must_divide_shape(self, device, layout, blocksize):
        with pytest.raises(ValueError, match=r"divide the matrix's shape \(12, 30\)"):
            LAYOUTS[layout](build_weighted(device), blocksize)


def test_scipy_round_trip(device):
    adj = build_weighted(device)
    blocks = adj.to_scipy("bsr", blocksize=(2, 3))
    assert isinstance(blocks, scipy.sparse.bsr_matrix) and blocks.blocksize == (2, 3)
    assert np.array_equal(blocks.toarray(), adj.to_dense().cpu().numpy())
    restored = SparseTensor.from_scipy(blocks)
    assert_valid_pattern(restored)
    assert torch.equal(restored.to_dense(), adj.to_dense().cpu())
    with pytest.raises(ValueError, match="only the layout 'bsr'"):
        adj.to_scipy("csr", blocksize=2)

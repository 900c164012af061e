"""Matrices between SciPy, which builds and cuts sparse ones, and torch, which multiplies them."""

import warnings

import torch
from scipy.sparse import csr_array, sparray
from torch import Tensor

_ALWAYS_STRIDED = 2**12


def as_scipy(matrix: Tensor) -> csr_array:
    matrix = matrix.detach().cpu()
    if matrix.layout is torch.strided:
        return csr_array(matrix.double().numpy())
    parts = matrix.values(), matrix.col_indices(), matrix.crow_indices()
    return csr_array(tuple(part.numpy() for part in parts), shape=tuple(matrix.shape))


def as_torch(matrix: sparray, device: torch.device, most_fill: float) -> Tensor:
    """Strided if that takes at most `most_fill` times its entries; or else CSR, with any zeros."""
    rows, columns = matrix.shape
    if rows * columns <= max(most_fill * matrix.nnz, _ALWAYS_STRIDED):
        return torch.from_numpy(matrix.toarray()).to(device)
    matrix = matrix.tocsr()
    matrix.sort_indices()
    starts, places, values = map(torch.from_numpy, (matrix.indptr, matrix.indices, matrix.data))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse (CSR tensor support|invariant checks)")
        return torch.sparse_csr_tensor(starts, places, values, (rows, columns), device=device)

import torch
from torch import Tensor


def gp_posterior(chol: Tensor, cross: Tensor, prior: Tensor) -> Tensor:
    solved = torch.linalg.solve_triangular(chol, cross.flatten(0, 1).T, upper=False)
    solved = solved.T.unflatten(0, cross.shape[:2])
    explained = torch.linalg.vecdot(solved, solved) if prior.ndim == 2 else solved @ solved.mT
    return (prior - explained).contiguous()

"""Holding a fitted posterior to the brute-force answer, whatever the model's conventions."""

import oracle
import torch
from zoo import Net

from pylla import ELLA, Laplace, VaLLA

STRUCTURES = ["diag", "kron", "ekfac", "full", "lowrank", "gp", "ella", "valla"]


def plain(model, call):
    """The model as the oracle takes it: `call(model, x)` gives the outputs, with C last."""
    return Net(lambda m, x: call(m.inner, x), inner=model)


def rows(reference, x, C, columns=slice(None)):
    """Outputs [rows, C] and the Jacobian [rows, C, P], with a row for each position."""
    f, J = oracle.jacobian(reference, x)
    return f.reshape(-1, C), J.reshape(-1, C, J.shape[2])[..., columns]


def ggn(likelihood, f, J):
    return J.flatten(0, 1).T @ (oracle.output_hessian(likelihood, f) @ J).flatten(0, 1)


def fit(structure, model, likelihood, data, subset="all", **options):
    if structure == "ella":
        posterior = ELLA(model, likelihood, 4, 2, **options)
    elif structure == "valla":
        posterior = VaLLA(model, likelihood, "kmeans", 3, **options)
        posterior.fit(data, iterations=2)
        return posterior
    else:
        posterior = Laplace(model, likelihood, subset, structure, **options)
    posterior.fit(data)
    return posterior


def covariance_of_weights(structure, posterior, H, reference):
    """[P, P]: from the exact GGN H, or where the method approximates that, from its own state."""
    eye = torch.eye(len(H), dtype=torch.float64)
    if structure in ("full", "gp"):
        return (H + eye).inverse()
    if structure == "diag":
        return (H.diagonal() + 1).reciprocal().diag()
    if structure == "ella":
        V = posterior.dual_directions.double()
        return V @ (V.T @ (H + eye) @ V).inverse() @ V.T
    if structure == "valla":
        z = posterior.inducing_locations
        batches = z if isinstance(z, list) else [z]
        J = [row for batch in batches for row in oracle.jacobian(reference, batch)[1]]
        J = torch.stack([row[c] for row, c in zip(J, posterior.inducing_classes, strict=True)])
        root = posterior.variational_root.T @ J
        return (posterior.prior_precision.double() * eye + root.T @ root).inverse()
    root = posterior._solver.colour(eye, posterior._scale())
    if structure == "ekfac":  # in its own basis, it is the exact diagonal
        basis = root / root.norm(dim=1, keepdim=True)
        return basis.T @ ((basis @ (H + eye) * basis).sum(1).reciprocal()[:, None] * basis)
    return root.T @ root


def assert_predicts(posterior, x, J, covariance, tolerance=1e-9):
    """Blocks, variances and the joint covariance, given the rows' Jacobian."""
    (N, C, _), flat = J.shape, J.flatten(0, 1)
    joint = flat @ covariance @ flat.T
    blocks = oracle.marginals(joint.view(N, C, N, C))
    oracle.assert_close(posterior.predictive_moments(x)[1].reshape(N, C, C), blocks, tolerance)
    oracle.assert_close(posterior._moments(x, "variance")[1], blocks.diagonal(0, 1, 2), tolerance)
    oracle.assert_close(posterior.predictive_moments(x, joint=True)[1], joint, tolerance)

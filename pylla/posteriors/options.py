"""Names for the string options, as laplace-torch has them. The strings themselves do as well."""

from enum import StrEnum

SubsetOfWeights = StrEnum("SubsetOfWeights", "ALL LAST_LAYER SUBNETWORK")
HessianStructure = StrEnum("HessianStructure", "FULL KRON EKFAC DIAG LOWRANK GP")
FunctionalApproximation = StrEnum("FunctionalApproximation", "SOD NYSTROM VARIATIONAL")
PredType = StrEnum("PredType", "GLM NN GP")
LinkApprox = StrEnum("LinkApprox", "MC PROBIT BRIDGE BRIDGE_NORM")
TuningMethod = StrEnum("TuningMethod", "MARGLIK GRIDSEARCH")
PriorStructure = StrEnum("PriorStructure", "SCALAR DIAG LAYERWISE")

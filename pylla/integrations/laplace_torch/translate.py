"""laplace-torch's likelihoods and last layers, in pylla's terms."""

from typing import Any

import laplace

from ...likelihoods import BY_NAME, Likelihood


def likelihood_of(theirs: Any) -> Likelihood | None:
    """pylla's likelihood of the same name and options, or None for a user's own class."""
    kind = BY_NAME.get(theirs.name)
    if kind is None or type(theirs) is not getattr(laplace, kind.__name__):
        return None
    return kind(**theirs.hyperparameters())


def last_layer_name(extractor: Any) -> str:
    """That of a `FeatureExtractor`'s last layer, within the model that it wraps."""
    modules = extractor.model.named_modules()
    return next(name for name, module in modules if module is extractor.last_layer)

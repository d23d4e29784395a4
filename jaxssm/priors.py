"""Priors for `fit(..., prior={path: prior})`."""

from jaxssm.learn.priors import Beta, Dirichlet, Gamma, NormalInverseWishart, Sticky

__all__ = ["Beta", "Dirichlet", "Gamma", "NormalInverseWishart", "Sticky"]

"""Transitions of an HMM: driven by inputs, banded, or left to right."""

from jaxssm.models.transitions import Logistic, banded, left_to_right

__all__ = ["Logistic", "banded", "left_to_right"]

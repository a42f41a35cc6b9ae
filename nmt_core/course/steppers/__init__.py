"""Figures that a reader steps through, in the book or in Jupyter, without a network."""

from nmt_core.course.steppers.builders import (
    BeamCandidate,
    build_attention_stepper,
    build_beam_search_stepper,
    build_recoversat_stepper,
)
from nmt_core.course.steppers.stepper import Stepper

__all__ = [
    "BeamCandidate",
    "Stepper",
    "build_attention_stepper",
    "build_beam_search_stepper",
    "build_recoversat_stepper",
]

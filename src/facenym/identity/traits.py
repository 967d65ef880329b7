"""The apparent sex, age and group of a new identity."""

import numpy as np

from facenym.types import DEMOGRAPHIC_GROUPS, MAX_CHILD_AGE, Traits

_MIN_ADULT_AGE = 23
"""Age estimates are often ten years off, so an estimate between `MAX_CHILD_AGE` and this is raised to an adult's."""
_MAX_SAMPLED_AGE = 75
_GROUP_CONCENTRATION = 0.15


def fit_traits(estimated: Traits) -> Traits:
    """Return traits for a virtual face that match the `estimated` traits of the real one."""
    age = estimated.age if estimated.age < MAX_CHILD_AGE else max(estimated.age, _MIN_ADULT_AGE)
    return Traits(estimated.feminine, age, estimated.groups)


def sample_traits(rng: np.random.Generator) -> Traits:
    """Return an adult's traits, sampled from `rng` independently of any real face."""
    feminine, age = float(rng.integers(2)), rng.triangular(_MIN_ADULT_AGE, _MIN_ADULT_AGE, _MAX_SAMPLED_AGE)
    return Traits(feminine, age, rng.dirichlet(np.full(len(DEMOGRAPHIC_GROUPS), _GROUP_CONCENTRATION)))

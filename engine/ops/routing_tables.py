"""These tables give uneven routing its drawn values: the tokens' preferences, their choices and the experts' rows."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

_PERIOD = 4096


@dataclass(frozen=True)
class PowerLaw:
    """Each token picks `top_k` different experts. The one of rank r is liked in proportion to r ** -exponent.

    The draw is fixed, so that a prediction knows the very rows that a measurement has. It repeats every `period`.
    """

    tokens: int
    experts: int
    top_k: int
    exponent: float

    @property
    def period(self) -> int:
        return min(self.tokens, _PERIOD)

    @property
    def preferences(self) -> NDArray[np.float32]:
        """Return [period, experts]. The largest of a row are a weighted sample without replacement."""
        random = np.random.default_rng(0)
        ranks = random.permutation(self.experts) + 1
        return np.asarray(random.gumbel(-self.exponent * np.log(ranks), size=(self.period, self.experts)), np.float32)

    @property
    def choices(self) -> NDArray[np.intp]:
        return np.resize(_period_choices(self), (self.tokens, self.top_k))

    @property
    def places(self) -> NDArray[np.intp]:
        return np.argsort(np.argsort(self.choices, axis=None, kind="stable"))

    @property
    def sizes(self) -> tuple[int, ...]:
        """Return the rows that each expert gets."""
        return _sizes(self)


@lru_cache(maxsize=16)
def _sizes(law: PowerLaw) -> tuple[int, ...]:
    choices, (periods, rest) = _period_choices(law), divmod(law.tokens, law.period)
    whole, last = (np.bincount(each.ravel(), minlength=law.experts).tolist() for each in (choices, choices[:rest]))
    return tuple(periods * first + second for first, second in zip(whole, last, strict=True))


@lru_cache(maxsize=16)
def _period_choices(law: PowerLaw) -> NDArray[np.intp]:
    return np.argsort(-law.preferences, axis=1, kind="stable")[:, : law.top_k].copy()


@dataclass(frozen=True)
class LawTable:
    """This table has one of a power law's arrays."""

    law: PowerLaw
    array: Literal["preferences", "choices", "places"]

    def at(self, indices: NDArray[np.int64], random: np.random.Generator) -> NDArray[Any]:
        return np.take(getattr(self.law, self.array), indices)


@dataclass(frozen=True)
class OwnFirst:
    """This table has a place for each choice. Those that are a rank's own come first, in their order."""

    own: range

    def at(self, indices: NDArray[np.int64], random: np.random.Generator) -> NDArray[Any]:
        earlier_own = (indices - self.own.start + self.own.step - 1) // self.own.step
        return np.where(indices % self.own.step == self.own.start, earlier_own, len(self.own) + indices - earlier_own)


@dataclass(frozen=True)
class FirstRows:
    """This table has the first row of each group of these sizes, and then the number of rows."""

    sizes: tuple[int, ...]

    def at(self, indices: NDArray[np.int64], random: np.random.Generator) -> NDArray[Any]:
        return np.cumsum((0, *self.sizes))[indices]

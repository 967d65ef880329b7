"""Per-track measurements that are reused and smoothed across video frames, to save time and prevent flicker."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from facenym.types import Array

_MEASUREMENT_SMOOTHING = 0.35


@dataclass(eq=False)
class SmoothedValue[T: (float, Array)]:
    """A cached measurement and its exponential moving average."""

    measurement: T | None = None
    average: T | None = None

    def get_or_measure(self, measure: Callable[[], T]) -> T:
        """Update the average with the cached measurement and return it. `measure` is called if none is cached."""
        if self.measurement is None:
            self.measurement = measure()
        return self.update_average(self.measurement, _MEASUREMENT_SMOOTHING)

    def update_average(self, value: T, weight: float) -> T:
        """Move the average toward `value` by the fraction `weight`, and return it."""
        previous: Any = value if self.average is None else self.average
        self.average = average = previous + weight * (value - previous)
        return average


@dataclass(eq=False)
class RenderState:
    """The render state of one track. A generator uses the fields that it needs; a photo gets a new instance."""

    light: SmoothedValue[Array] = field(default_factory=SmoothedValue)
    texture: SmoothedValue[Array] = field(default_factory=SmoothedValue)
    skin_extent: SmoothedValue[Array] = field(default_factory=SmoothedValue)
    blur: SmoothedValue[float] = field(default_factory=SmoothedValue)
    grain: SmoothedValue[float] = field(default_factory=SmoothedValue)
    key_frame: Any = None
    """What a generator that draws only some frames keeps of the last one."""
    invalidation_count: int = 0

    def invalidate(self) -> None:
        """Drop the cached measurements, so that the next render repeats them. The averages are kept."""
        self.invalidation_count += 1
        for value in (self.light, self.texture, self.skin_extent, self.blur, self.grain):
            value.measurement = None

"""The configuration of one evaluation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, get_args

from facenym.errors import UsageError
from facenym.generators.registry import DEFAULT_GENERATOR, PRIMARY_GENERATORS, GeneratorName, Mode
from facenym.models.registry import DEFAULT_DETECTOR, DEFAULT_RECOGNIZER
from facenym.pipelines.options import Options, TraitChoice

ProtocolName = Literal["faces", "watermark", "accidents", "ownership", "reconstruction", "deepfakes", "transfer"]


@dataclass(frozen=True, kw_only=True)
class Study:
    """The options of `evaluate`. Invalid values raise UsageError."""

    protocol: ProtocolName = "faces"
    recognisers: Sequence[str] = (DEFAULT_RECOGNIZER,)
    """The recognizers that score the faces."""
    detector: str = DEFAULT_DETECTOR
    """The detector that locates and aligns faces for `recognisers`."""
    pairs: str | Path | None = None
    """A file like LFW's pairs.txt. Only its images are used, and the EER is computed over its pairs."""
    folds: Sequence[int] = ()
    photos: int | None = None
    """The maximum number of images."""
    labels: str | Path | None = None
    """A table like FairFace's, which replaces the model-labeled sex, age and group."""
    modes: Sequence[Mode] = get_args(Mode)
    generators: Sequence[GeneratorName] = (DEFAULT_GENERATOR,)
    samplers: Sequence[str] = ("vmf",)
    traits: TraitChoice = "auto"
    ablations: str | Path | None = None
    """A directory with the ablated samplers' weights."""
    others: Mapping[str, Sequence[str | Path]] = field(default_factory=dict)
    """By tool name, the directory of its output, and optionally a second one produced with another key."""
    baselines: bool = True
    realism: bool = True
    inception: str | Path | None = None
    releases: int = 1_000_000
    """The number of releases in the vault during tracing."""
    tries: int = 1000
    """The number of attempts per impostor attack."""
    lessons: str | Path | None = None
    """A directory of training images for the reconstruction attack, of people who are not in the dataset."""
    queries: int = 2000
    """The maximum number of training images that the reconstruction attack anonymizes."""
    steps: int = 1000
    """The number of training steps of the reconstruction attack, at a batch size of 16."""
    peers: bool = False
    """Whether to measure the invisible-watermark package as a baseline."""
    overwrite: bool = False

    @property
    def sampler_generator(self) -> str | None:
        """The generator under which `samplers` are compared."""
        return next((name for name in self.generators if name in PRIMARY_GENERATORS), None)

    def __post_init__(self) -> None:
        if self.protocol not in get_args(ProtocolName):
            raise UsageError(f"protocol must be one of {', '.join(get_args(ProtocolName))}, not {self.protocol!r}")
        for generator in self.generators:
            Options(generator=generator)
        for mode in self.modes:
            Options(mode=mode, traits=self.traits)
        if isinstance(self.recognisers, str) or not self.recognisers:
            raise UsageError("recognisers must be a non-empty list")
        if self.folds and self.pairs is None:
            raise UsageError("--fold requires --pairs")
        if self.photos is not None and self.photos < 2:
            raise UsageError(f"--photos must be at least 2, not {self.photos}")
        for name, directories in self.others.items():
            if not 1 <= len(directories) <= 2 or not all(Path(directory).is_dir() for directory in directories):
                raise UsageError(f"{name}: another tool's output must be one directory, or two for different keys")

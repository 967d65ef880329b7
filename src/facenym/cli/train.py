"""The `train` command."""

import logging
from importlib import import_module
from pathlib import Path
from typing import Annotated, Literal

import typer

from facenym.errors import UsageError, import_optional
from facenym.models.registry import LATENT_VAE, find_model

Recipe = Literal[
    "detector",
    "verifier",
    "recogniser",
    "recogniser-2",
    "comparator",
    "head",
    "parser",
    "sketcher",
    "restorer",
    "inpainter",
    "fiva",
    "unmasker",
    "classifier",
    "latent",
    "hsae",
    "mixer",
    "anchors",
]
Ablation = Literal["kl", "without-ano", "without-div", "without-intra", "without-inter", "without-adv", "without-align"]


def train(
    recipe: Annotated[Recipe, typer.Argument()],
    data: Annotated[Path, typer.Argument(exists=True, file_okay=False, help="The data sets; see docs/training.md.")],
    work: Annotated[Path, typer.Option(help="The directory for labels, checkpoints and weights.")] = Path(
        "facenym-train"
    ),
    minutes: Annotated[float, typer.Option(min=0, help="How long a network trains, including resumed runs.")] = 60,
    labeller: Annotated[str, typer.Option(metavar="MODEL", help="The detector that labels the images.")] = "yunet",
    teacher: Annotated[
        list[Path] | None, typer.Option(exists=True, help="An ONNX recognizer to distill. It may be repeated.")
    ] = None,
    side: Annotated[Literal["128", "256"], typer.Option(help="The size of fiva's texture.")] = "128",
    space: Annotated[
        Literal["recogniser-1", "arc2face"], typer.Option(help="The embedding space that a sampler is fitted to.")
    ] = "recogniser-1",
    vae: Annotated[
        Path | None, typer.Option(exists=True, help="The VAE's directory, for latent.", show_default=LATENT_VAE)
    ] = None,
    ablation: Annotated[Ablation | None, typer.Option(help="A variant for Table 10 (hsae) or 11 (mixer).")] = None,
) -> None:
    """Train one of the shipped models. Run the same command again to resume."""
    if recipe in ("recogniser", "recogniser-2", "sketcher", "inpainter", "fiva") and not teacher:
        raise UsageError(f"recipe {recipe} needs --teacher; see docs/training.md")
    if ablation and recipe != ("hsae" if ablation == "kl" else "mixer"):
        raise UsageError(f"recipe {recipe} has no ablation {ablation}")
    with import_optional("train", "training"):
        from facenym.training.data.datasets import Corpus
        from facenym.training.teachers import UnsupportedTeacherError

        train = import_module(f"facenym.training.recipes.{recipe.replace('-', '_')}").train

    logging.getLogger("facenym").setLevel(logging.INFO)
    output_directory = work / "weights"
    output_directory.mkdir(parents=True, exist_ok=True)
    corpus = Corpus(data, work, find_model(labeller, "detector"), space)
    try:
        match recipe:
            case "head" | "anchors" | "comparator":
                train(corpus, output_directory)
            case "recogniser" | "recogniser-2" | "sketcher" | "inpainter":
                train(corpus, teacher, minutes, output_directory)
            case "latent":
                train(corpus, minutes, output_directory, vae)
            case "fiva":
                train(corpus, teacher, minutes, output_directory, int(side))
            case "hsae" | "mixer":
                train(corpus, minutes, output_directory, ablation)
            case _:
                train(corpus, minutes, output_directory)
    except UnsupportedTeacherError as error:
        raise UsageError(str(error)) from error
    print(f"The weights are in {output_directory}")

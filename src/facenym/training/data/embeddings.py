"""Embeddings of real faces: the samplers' training set."""

import numpy as np
import torch
from torch.nn import functional as fn

from facenym.analysis.recognizer import Recognizer
from facenym.models.registry import STEERING_RECOGNIZER, find_model
from facenym.nn.tensors import to_tensor
from facenym.training.data.cache import decode_images, load_or_build, unpack_images
from facenym.training.data.crops import load_labeled_crops
from facenym.training.data.datasets import Corpus, read_rgb
from facenym.training.data.tensor_augmentation import jitter_alignment
from facenym.training.recipes.recogniser import load_trained_recognizer
from facenym.training.trainer import DEVICE, autocast_bf16
from facenym.types import Array


def load_embeddings(corpus: Corpus) -> dict[str, Array]:
    """Return (N, 512) unit `vectors` and their `people` indices. The rows of one person are adjacent."""

    def embed() -> dict[str, Array]:
        labeled, network, vectors = load_labeled_crops(corpus), load_trained_recognizer(corpus), []
        for crops in torch.from_numpy(decode_images(unpack_images(labeled, "crops")[: len(labeled["people"])])).split(
            64
        ):
            inputs = jitter_alignment(to_tensor(crops.to(DEVICE)))
            with autocast_bf16(DEVICE):
                vectors.append(fn.normalize(network(inputs)[0].float()).cpu())
        return {"vectors": np.concatenate(vectors), "people": labeled["people"]}

    def embed_with_other_model() -> dict[str, Array]:
        recognizer, photos = Recognizer(find_model(corpus.embedding_space, "recogniser")), corpus.load_photos("celeba")
        people = np.unique([photo.path.name.split("_")[0] for photo in photos], return_inverse=True)[1]
        return {"vectors": np.array([recognizer.embed(read_rgb(x.path), x.points) for x in photos]), "people": people}

    if corpus.embedding_space == STEERING_RECOGNIZER:
        return load_or_build(corpus.work_directory / "embeddings.npz", embed)
    return load_or_build(corpus.work_directory / f"embeddings-{corpus.embedding_space}.npz", embed_with_other_model)


def get_weights_name(corpus: Corpus, sampler: str, ablation: str | None = None) -> str:
    """Return the file stem of the weights of `sampler`, for `ablation` and the corpus's embedding space."""
    return f"{sampler}-{ablation or 1}" + f"-{corpus.embedding_space}" * (corpus.embedding_space != STEERING_RECOGNIZER)

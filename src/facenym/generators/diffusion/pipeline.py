"""Arc2Face on diffusers. Weights are safetensors, or are read by PyTorch's restricted unpickler; no code is loaded."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import diffusers
import numpy as np
import torch
import transformers
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional as fn

from facenym.errors import ModelError, UsageError
from facenym.generators.diffusion.watermark import load_active_encoder
from facenym.models.download import fetch_repository
from facenym.models.registry import ARC2FACE, LATENT_ENCODER_FILE, LCM_LORA, STABLE_DIFFUSION, VAE_FILES
from facenym.types import Array, Image

PROMPT = "photo of a id person"
_DEFAULT_STEPS = 25
_MAX_STEPS = 200
_GUIDANCE_SCALE = 3.0
_MAX_LCM_STEPS = 8
"""Up to this many steps, the latent consistency schedule is used."""
_BASE_FILES = [
    "scheduler/scheduler_config.json",
    *(f"tokenizer/{x}" for x in ("vocab.json", "merges.txt", "tokenizer_config.json", "special_tokens_map.json")),
]
_ARC2FACE_FILES = [
    *(
        f"{part}/{file}"
        for part in ("arc2face", "controlnet")
        for file in ("config.json", "diffusion_pytorch_model.safetensors")
    ),
    *("encoder/config.json", "encoder/pytorch_model.bin"),
]
_ADAPTER = "exp_adapter/exp_adapter.bin"
_LORA = "pytorch_lora_weights.safetensors"


class Pipeline:
    """Stable Diffusion with Arc2Face and its ControlNet, configured by FACENYM_DIFFUSION_STEPS and FACENYM_SMIRK."""

    def __init__(self) -> None:
        steps = os.environ.get("FACENYM_DIFFUSION_STEPS", str(_DEFAULT_STEPS))
        smirk = os.environ.get("FACENYM_SMIRK")
        if not steps.isdecimal() or not 1 <= int(steps) <= _MAX_STEPS:
            raise UsageError(f"FACENYM_DIFFUSION_STEPS must be from 1 to {_MAX_STEPS}, not {steps!r}")
        self.steps, self.expression_encoder = int(steps), None
        self._device = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
        self._dtype = torch.float16 if self._device == "cuda" else torch.float32
        arc2face_directory = fetch_repository(ARC2FACE, _ARC2FACE_FILES + [_ADAPTER] * bool(smirk))
        base_directory = fetch_repository(STABLE_DIFFUSION, _BASE_FILES)
        diffusers.utils.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        try:
            self._writer = load_active_encoder()
            self.components = self._load_components(arc2face_directory, base_directory)
            if self.steps <= _MAX_LCM_STEPS:
                self.components.load_lora_weights(load_file(fetch_repository(LCM_LORA, [_LORA]) / _LORA))
                self.components.fuse_lora()
            if smirk:
                from facenym.generators.diffusion.expression import ExpressionEncoder

                self.expression_encoder = ExpressionEncoder(Path(smirk))
                self.components.load_ip_adapter(
                    torch.load(arc2face_directory / _ADAPTER, "cpu", weights_only=True), "", "", None
                )
            if self._writer:
                channel_count = self.components.vae.config.block_out_channels[0]
                if self._writer.to(self._device).mix.out_channels != channel_count:
                    raise ValueError(f"{LATENT_ENCODER_FILE} was not trained in a VAE of {channel_count} channels")
        except Exception as error:  # the libraries' errors share no base class
            raise ModelError(f"the diffusion generator's weights cannot be loaded ({error})") from error
        self.components.to(self._device).set_progress_bar_config(disable=True)
        self.size_px = self.components.unet.config.sample_size * self.components.vae_scale_factor

    def _fetch_vae(self) -> Path:
        """Return the directory of the VAE that the watermark's encoder names, or else of the base model's."""
        if self._writer and self._writer.vae_repository:
            return fetch_repository(self._writer.vae_repository, VAE_FILES)
        return fetch_repository(STABLE_DIFFUSION, [f"vae/{filename}" for filename in VAE_FILES]) / "vae"

    def _load_components(self, arc2face_directory: Path, base_directory: Path) -> Any:
        library: Any = diffusers
        load_options = {"torch_dtype": self._dtype, "use_safetensors": True}
        scheduler_class = library.LCMScheduler if self.steps <= _MAX_LCM_STEPS else library.DPMSolverMultistepScheduler
        return library.StableDiffusionControlNetPipeline(
            vae=library.AutoencoderKL.from_pretrained(self._fetch_vae(), **load_options),
            text_encoder=transformers.CLIPTextModel.from_pretrained(
                arc2face_directory / "encoder", dtype=self._dtype, weights_only=True
            ),
            tokenizer=transformers.CLIPTokenizer.from_pretrained(base_directory / "tokenizer"),
            unet=library.UNet2DConditionModel.from_pretrained(arc2face_directory / "arc2face", **load_options),
            controlnet=library.ControlNetModel.from_pretrained(arc2face_directory / "controlnet", **load_options),
            scheduler=scheduler_class.from_pretrained(base_directory / "scheduler"),
            safety_checker=None,
            feature_extractor=None,
            requires_safety_checker=False,
        )

    @torch.no_grad()
    def encode_prompts(self, vectors: Array) -> Tensor:
        """Return (N, 77, D) prompt embeddings, with each of the zero-padded `vectors` in place of the token `id`."""
        tokenizer, encoder = self.components.tokenizer, self.components.text_encoder
        ids = tokenizer([PROMPT] * len(vectors), padding="max_length", return_tensors="pt").input_ids.to(self._device)
        padded = fn.pad(torch.tensor(vectors), (0, encoder.config.hidden_size - vectors.shape[1])).to(
            self._device, self._dtype
        )
        is_id_token = (ids == tokenizer.encode("id", add_special_tokens=False)[0])[..., None]
        with encoder.get_input_embeddings().register_forward_hook(
            lambda _, __, x: torch.where(is_id_token, padded[:, None], x)
        ):
            return encoder(ids).last_hidden_state

    def __call__(
        self, vectors: Array, controls: Sequence[Image], seed: int, expressions: Tensor | None, signs: Array | None
    ) -> Array:
        """Return (N, S, S, 3) images for (N, 512) `vectors` and N normal maps `controls`, all from the noise `seed`.

        `expressions` is (N, 55), and `signs` is (N, 128).
        """
        if expressions is not None and len(vectors) > 1:  # diffusers gives a whole batch one input of an adapter
            rows = [slice(k, k + 1) for k in range(len(vectors))]
            return np.vstack(
                [self(vectors[k], controls[k], seed, expressions[k], None if signs is None else signs[k]) for k in rows]
            )
        guidance, adapter_inputs = 1.0 if self.steps <= _MAX_LCM_STEPS else _GUIDANCE_SCALE, {}
        if self.expression_encoder:
            codes = (torch.zeros(1, 55) if expressions is None else expressions)[:, None].to(self._dtype)
            adapter_inputs["ip_adapter_image_embeds"] = [torch.cat([0 * codes, codes]) if guidance > 1 else codes]
        with ExitStack() as stack:
            if self._writer and signs is not None:
                stack.enter_context(
                    self._writer.attach_to_decoder(self.components.vae, torch.tensor(signs).float().to(self._device))
                )
            images = self.components(
                prompt_embeds=self.encode_prompts(vectors),
                image=torch.from_numpy(np.array(controls)).permute(0, 3, 1, 2) / 255,
                num_inference_steps=self.steps,
                guidance_scale=guidance,
                generator=[torch.Generator().manual_seed(seed) for _ in vectors],
                output_type="np",
                **adapter_inputs,
            ).images
        return (255 * images).round().astype(np.uint8, order="C")

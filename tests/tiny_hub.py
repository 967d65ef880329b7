"""Arc2Face and Stable Diffusion at a tiny size with random weights, in the hub's directory layout."""

import json
import string

import diffusers
import torch
import transformers
from safetensors.torch import save_file
from torch import nn

from facenym.generators.diffusion.expression import ExpressionEncoder
from facenym.training.export import export_onnx

HIDDEN_SIZE = 520
UNET_CONFIG = {
    "block_out_channels": (8, 16),
    "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"),
    "layers_per_block": 1,
    "norm_num_groups": 4,
    "attention_head_dim": 2,
    "cross_attention_dim": HIDDEN_SIZE,
}


def build_tiny_hub(root):
    """Write the models under `root`, and return the environment variables that select them."""
    torch.manual_seed(0)
    arc2face, base = root / "Arc2Face", root / "base"
    _build_base_model(base)
    unet = diffusers.UNet2DConditionModel(16, up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"), **UNET_CONFIG)
    controlnet = diffusers.ControlNetModel(conditioning_embedding_out_channels=(4, 4, 8, 8), **UNET_CONFIG)
    for weights in (
        tensor for tensor in controlnet.parameters() if not tensor.any()
    ):  # untrained, it would have no effect
        nn.init.normal_(weights, std=0.3)
    for conv in controlnet.controlnet_cond_embedding.blocks:
        nn.init.kaiming_normal_(conv.weight)
    unet.conv_out.weight.data *= 10
    unet.save_pretrained(arc2face / "arc2face")
    controlnet.save_pretrained(arc2face / "controlnet")
    sizes = {"hidden_size": HIDDEN_SIZE, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    encoder = transformers.CLIPTextModel(
        transformers.CLIPTextConfig(vocab_size=55, bos_token_id=53, eos_token_id=54, **sizes)
    )
    encoder.config.save_pretrained(arc2face / "encoder")
    legacy_state = {
        "text_model." + name.removeprefix("text_model."): tensor for name, tensor in encoder.state_dict().items()
    }
    torch.save(legacy_state, arc2face / "encoder/pytorch_model.bin")
    recognizer = nn.Sequential(nn.AvgPool2d(14), nn.Flatten(), nn.Linear(192, 512))
    export_onnx(recognizer, torch.zeros(1, 3, 112, 112), ["embedding"], arc2face / "arcface.onnx")
    _build_adapters(root, unet)
    return {
        "FACENYM_ARC2FACE": arc2face,
        "FACENYM_DIFFUSION_BASE": base,
        "FACENYM_LCM": root,
        "FACENYM_SMIRK": root / "smirk.pt",
    }


def _build_base_model(directory):
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    diffusers.AutoencoderKL(block_out_channels=(8,) * 4, norm_num_groups=4, sample_size=128, **blocks).save_pretrained(
        directory / "vae"
    )
    diffusers.PNDMScheduler(
        beta_start=0.00085, beta_end=0.012, beta_schedule="scaled_linear", steps_offset=1
    ).save_pretrained(directory / "scheduler")
    special = {
        "bos_token": "<|startoftext|>",
        "eos_token": "<|endoftext|>",
        "pad_token": "<|endoftext|>",
        "unk_token": "<|endoftext|>",
    }
    tokens = [
        *string.ascii_lowercase,
        *(x + "</w>" for x in [*string.ascii_lowercase, "id"]),
        "<|startoftext|>",
        "<|endoftext|>",
    ]
    (directory / "tokenizer").mkdir()
    (directory / "tokenizer/merges.txt").write_text("#version: 0.2\ni d</w>\n")
    for name, content in [
        ("vocab", {x: index for index, x in enumerate(tokens)}),
        ("special_tokens_map", special),
        ("tokenizer_config", special | {"model_max_length": 77}),
    ]:
        (directory / f"tokenizer/{name}.json").write_text(json.dumps(content))


def _build_adapters(root, unet):
    cross_attention_names = [name.removesuffix(".processor") for name in unet.attn_processors if "attn2" in name]
    adapter = {
        f"{2 * index + 1}.to_{part}_ip.weight": torch.randn(16, HIDDEN_SIZE) / 8
        for index in range(len(cross_attention_names))
        for part in "kv"
    }
    projection = {
        "proj.weight": torch.randn(4 * HIDDEN_SIZE, 55),
        "proj.bias": torch.randn(4 * HIDDEN_SIZE),
        "norm.weight": torch.ones(HIDDEN_SIZE),
        "norm.bias": torch.zeros(HIDDEN_SIZE),
    }
    (root / "Arc2Face/exp_adapter").mkdir()
    torch.save({"image_proj": projection, "ip_adapter": adapter}, root / "Arc2Face/exp_adapter/exp_adapter.bin")
    torch.save(
        {f"smirk_encoder.expression_encoder.{x}": y for x, y in ExpressionEncoder(None).state_dict().items()},
        root / "smirk.pt",
    )
    lora = {
        f"unet.{name}.to_q.lora_{part}.weight": torch.randn(shape)
        for name in cross_attention_names
        for part, shape in [("A", (2, 16)), ("B", (16, 2))]
    }
    save_file(lora, root / "pytorch_lora_weights.safetensors")

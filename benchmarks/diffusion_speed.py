"""CPU time per face of a full-size diffusion model with random weights, compared with the mesh generator."""

import time

import diffusers
import numpy as np
import torch

from facenym.generators.mesh.generator import MeshGenerator
from facenym.generators.mesh.synthetic_subject import SyntheticSubject


def measure_seconds(function):
    """Return the wall time of `function()`."""
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


@torch.no_grad()
def main():
    """Run the benchmark and print its results."""
    subject = SyntheticSubject(MeshGenerator(), 0, 1)
    mesh_s = np.median([measure_seconds(subject.render_portrait) for _ in range(30)])
    # These classes default to the sizes of Stable Diffusion 1.
    unet = diffusers.UNet2DConditionModel(64, cross_attention_dim=768)
    controlnet = diffusers.ControlNetModel(cross_attention_dim=768)
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    vae = diffusers.AutoencoderKL(block_out_channels=(128, 256, 512, 512), layers_per_block=2, **blocks)
    inputs = torch.randn(1, 4, 64, 64), 500, torch.randn(1, 77, 768)

    def run_step():
        down, middle = controlnet(*inputs, torch.rand(1, 3, 512, 512), return_dict=False)
        unet(*inputs, down_block_additional_residuals=down, mid_block_additional_residual=middle)

    step_s, decode_s = (
        min(measure_seconds(run_step), measure_seconds(run_step)),
        measure_seconds(lambda: vae.decode(inputs[0])),
    )
    print(
        f"U-Net of {unet.num_parameters() / 1e6:.0f} million weights; one step {step_s:.1f} s, decoding"
        f" {decode_s:.1f} s"
    )
    for name, pass_count in [("25 steps with guidance", 50), ("4 steps", 4)]:
        total_s = pass_count * step_s + decode_s
        print(
            f"{name}: {total_s:.0f} s a face, {total_s / mesh_s:,.0f} times the mesh generator's {1000 * mesh_s:.1f} ms"
        )


if __name__ == "__main__":
    main()

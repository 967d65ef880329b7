"""Color quantization for GIF."""

import numpy as np
import PIL.Image

from facenym.types import Array, Image

GIF_PALETTE_SIZE = 256
_SEARCH_CHUNK_SIZE = 4096


def quantize_colors(pixels: Image, source: Image | None, max_colors: int = GIF_PALETTE_SIZE) -> tuple[Array, Array]:
    """Return a palette index for each of `pixels` (..., 3), and the (N, 3) palette, with N <= `max_colors`.

    Pixels equal to `source` stay exact if their colors fit; the remaining entries go to the changed pixels.
    """
    codes = _pack_rgb(pixels)
    is_unchanged = np.zeros(codes.shape, bool) if source is None else codes == _pack_rgb(source)
    if len(kept_codes := np.unique(codes[is_unchanged])) > max_colors:
        is_unchanged, kept_codes = np.zeros_like(is_unchanged), kept_codes[:0]
    palette = kept_codes.astype("<u4")[:, None].view(np.uint8)[:, :3]
    indices = kept_codes.searchsorted(codes).astype(np.uint8)
    if len(changed_pixels := pixels[~is_unchanged]):
        if len(kept_codes) < max_colors:
            quantized = PIL.Image.fromarray(changed_pixels[None]).quantize(
                max_colors - len(kept_codes), PIL.Image.Quantize.MAXCOVERAGE
            )
            palette = np.vstack([palette, np.array(quantized.getpalette(), np.uint8).reshape(-1, 3)])[:max_colors]
        indices[~is_unchanged] = _find_nearest_indices(changed_pixels, palette)
    return indices, palette


def _pack_rgb(pixels: Image) -> Array:
    return pixels @ np.array([1, 2**8, 2**16], np.int32)


def _find_nearest_indices(colors: Array, palette: Array) -> Array:
    """Search exactly: Pillow's lookup has steps of four levels, which is coarser than the watermark."""
    _, first_indices, inverse_indices = np.unique(_pack_rgb(colors), return_index=True, return_inverse=True)
    entries = palette.astype(np.float32)
    chunks = np.array_split(colors[first_indices].astype(np.float32), len(first_indices) // _SEARCH_CHUNK_SIZE + 1)
    nearest_indices = [((entries**2).sum(1) - 2 * chunk @ entries.T).argmin(1) for chunk in chunks]
    return np.concatenate(nearest_indices)[inverse_indices]

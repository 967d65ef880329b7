"""The first paper's generator: Stable Diffusion 1.5 with Arc2Face. Only this package needs the extra `diffusion`."""

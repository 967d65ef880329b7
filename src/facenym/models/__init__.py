"""The model registry, downloads and inference runtimes."""

"""One module or package per `facenym train` recipe, each with a `train` function."""

"""PyTorch recipes that produce every shipped weight file. No runtime module imports them."""

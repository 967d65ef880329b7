"""The watermark's encoder and decoder, and the p-value of a match."""

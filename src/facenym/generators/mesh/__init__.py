"""The mesh generator: one texture per identity, rasterized through the face mesh."""

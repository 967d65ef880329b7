"""The generators of virtual faces, one subpackage each, and the compositing that they share."""

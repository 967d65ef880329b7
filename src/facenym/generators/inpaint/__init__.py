"""The generator `inpaint`: a network draws each face into a hole in its scene."""

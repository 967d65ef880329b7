"""Tokens, proofs and challenges with which an owner claims a virtual face."""

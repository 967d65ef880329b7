"""Virtual identities as unit vectors."""

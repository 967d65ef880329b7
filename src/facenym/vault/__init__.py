"""The database of people, identities and releases, and its encryption."""

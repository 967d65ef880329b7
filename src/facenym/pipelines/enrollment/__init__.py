"""Enrollment of people, and the search for their identities."""

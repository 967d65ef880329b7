"""The tables, figures and HTML pages of an evaluation."""

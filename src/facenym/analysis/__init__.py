"""Face detection, mesh fitting, parsing and recognition."""

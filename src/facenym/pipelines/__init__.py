"""The use cases: the only code that connects the stages."""

"""The parts of tools/dev."""

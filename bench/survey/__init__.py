"""The parts of the `survey` scenario."""

"""The parts that the examples of the deep models share."""

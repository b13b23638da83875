"""The parts of ``GraphTensor`` that have files of their own."""

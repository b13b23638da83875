"""KroneckerGNN with its defaults and a plain optimiser, beside what its users would have run."""

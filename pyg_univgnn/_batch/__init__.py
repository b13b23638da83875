"""Which row is which tuple of nodes, and every check of the caller's tensors."""

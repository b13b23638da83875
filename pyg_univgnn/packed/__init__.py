"""Batches of dense tensors of mixed sizes, stored without padding."""

"""Time and memory of a forward and backward pass, beside peers and floors: `make bench`."""

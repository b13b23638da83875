"""The operators, on packed rows. Each file holds one's schema, shape, gradient and price."""

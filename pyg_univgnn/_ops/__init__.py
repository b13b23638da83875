"""The operators, on packed rows. Each file holds one's schema, shape, gradient and size guard."""

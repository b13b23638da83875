"""The order-3 hidden tensor as one vectorised CPU loop. Numba is imported on first use."""

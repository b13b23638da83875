"""The order-3 hidden tensor as one vectorised CPU loop. It is loaded or compiled on first use."""

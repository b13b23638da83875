"""Partitions, the operator basis and execution plans. Nothing here imports torch."""

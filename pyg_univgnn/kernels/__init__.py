"""Executors of the plans, as functions on packed rows."""

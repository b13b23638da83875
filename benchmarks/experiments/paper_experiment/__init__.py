"""The parts of figure3.py."""

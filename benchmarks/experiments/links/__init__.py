"""The parts of link_prediction.py."""

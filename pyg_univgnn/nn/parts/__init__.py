"""The parts of which the models and convolutions are made, besides the layers."""

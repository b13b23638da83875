"""Open what versions 0.4 and 0.9 stored. No other part of the package knows of those versions."""

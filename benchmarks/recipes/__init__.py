"""Other people's training recipes, each run as it is and with its convolutions wrapped.

The settings are those of PyG's example scripts (Fey and Lenssen, 2019), unless a recipe credits
others. A recipe takes ``wrap``, which it applies to each convolution, and knows nothing else of us.
"""

"""The edit distance between two tensors, and the search for the relabelling that attains it."""

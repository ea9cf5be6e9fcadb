"""Models with seeded random weights, which need no download."""

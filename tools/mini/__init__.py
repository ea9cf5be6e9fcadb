"""Trains and scores `mini`, the small model that ships with sdfast."""

"""Measurements: whole jobs side by side, single operations, profiles, and a check against stock."""

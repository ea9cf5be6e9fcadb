"""Checking and loading the parts of a pipeline."""

"""From a prompt's text to tokens."""

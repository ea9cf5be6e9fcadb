"""What fast precision costs in quality."""

"""What a user hands in: the request, its scribble and its prompts."""

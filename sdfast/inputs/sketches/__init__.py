"""From a drawing, a scan or a photo of one to the scribble's control map."""

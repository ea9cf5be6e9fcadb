"""From text embeddings and a control map to pixels: the schedule, the denoising loop and decoding."""

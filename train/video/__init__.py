"""Video: clips in, latents on disk, the networks that train on them, and clips out."""

"""Video diffusion transformers, with diffusers' settings and tensor names."""

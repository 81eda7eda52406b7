"""Split a diffusion VAE across devices, exactly."""

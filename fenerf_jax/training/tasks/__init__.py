"""Training tasks: the GAN, the encoders and the parser."""

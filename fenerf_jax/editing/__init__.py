"""GAN inversion of photos and masks, and editing by repainted masks."""

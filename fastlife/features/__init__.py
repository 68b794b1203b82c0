"""Features of images, for signatures, clusters and Fréchet distances."""

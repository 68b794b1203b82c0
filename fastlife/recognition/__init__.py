"""Labels and novelty from a backbone's features."""

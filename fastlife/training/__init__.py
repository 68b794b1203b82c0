"""The one training loop, and what it runs on: random draws, optimisers, CUDA graphs and many devices."""

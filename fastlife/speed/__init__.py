"""Timing fastlife beside stock PyTorch, for `fastlife bench` and the suite in bench/."""

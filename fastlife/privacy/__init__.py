"""Keeping the networks from memorising images, and measuring whether they did."""

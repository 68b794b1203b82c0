"""Changing what a state knows, with no images: forgetting, renaming and merging."""

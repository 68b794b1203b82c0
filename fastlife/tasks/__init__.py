"""The steps that the methods share, from a task's arrival to the fitted priors."""

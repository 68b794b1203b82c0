"""Where a step's images come from: the task, the memories, or both."""

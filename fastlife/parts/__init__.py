"""What the methods are made of: experts, teacher, student, memory, expansion rules, pruning and features."""

"""Defines what each task reads, how it becomes tokens, and how it is scored."""

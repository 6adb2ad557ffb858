"""Turns a data loader into optimizer steps, each a set of examples that no layout changes."""

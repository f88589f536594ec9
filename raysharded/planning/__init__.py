"""Decide which layers go where, and how much memory each stage needs. Pure arithmetic."""

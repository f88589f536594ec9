"""Stages as Ray actors."""

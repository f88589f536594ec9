"""Find a checkpoint's files, check them, and read a stage's share."""

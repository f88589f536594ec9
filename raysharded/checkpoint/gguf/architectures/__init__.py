"""A file for each of llama.cpp's architectures that runs on one of our families."""

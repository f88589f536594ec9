"""What runs in a replica's engine process. Only this part of `serving` imports PyTorch."""

"""The one way from prompts, chats and training rows to tokens. It needs no PyTorch."""

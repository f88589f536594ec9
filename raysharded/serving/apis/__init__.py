"""OpenAI's requests and the bodies that answer them, and the routes that vLLM added."""

"""One chat core for every API: a `ChatRequest` becomes a prompt, and tokens become events."""

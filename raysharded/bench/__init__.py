"""Speed of prefill and decode, beside the peers that are installed."""

"""One range of layers on one device."""

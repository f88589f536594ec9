"""The parts that model families are composed of. Each declares its own weights and cache."""

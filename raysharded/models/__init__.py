"""One decoder, described by data, of which a stage holds a part."""

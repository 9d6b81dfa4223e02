"""The comparison of SAEs and transcoders on prose."""

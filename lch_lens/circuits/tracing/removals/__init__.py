"""Really removing units and swapping tokens of one prompt, in many variants at once."""

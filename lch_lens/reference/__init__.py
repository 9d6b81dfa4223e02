"""What a model's units do on ordinary data: their means, usual ranges and top examples."""

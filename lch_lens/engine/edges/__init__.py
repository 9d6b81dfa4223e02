"""A pass in which each head and MLP reads its own mixture of what earlier ones wrote."""

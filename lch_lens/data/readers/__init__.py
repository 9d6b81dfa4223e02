"""Files of texts, tables and images, read as users save them."""

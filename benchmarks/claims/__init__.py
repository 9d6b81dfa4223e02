"""Whether the paper's and the article's claims hold."""

"""The price of an edit: what it does to text that it should leave alone, and to what the model then says."""

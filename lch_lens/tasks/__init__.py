"""A behaviour to explain: prompts, answers and a metric, the tables that they load from, and their tokens."""

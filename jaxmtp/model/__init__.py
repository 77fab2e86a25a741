"""A Llama trunk with multi-token prediction heads."""

"""From text to batches: tokenizers, corpus readers, the token store and the loader."""

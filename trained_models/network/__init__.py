"""A model: the parts of a block, the one forward pass, its sites, and its TransformerLens form."""

"""One difference at a time between our training and the paper's."""

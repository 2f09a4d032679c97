"""Kinds of model whose circuit is known. Those held out had no say in the verdict rule."""

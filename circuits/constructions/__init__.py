"""Theories written as weights: models whose true circuit is known."""

"""From files, live models and pretrained models to a `Model`."""

"""The roles of Bai et al. (2023), and the optimisers that a layer may follow."""

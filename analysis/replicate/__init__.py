"""The experiments of `iclprobe replicate`. Each is a module with `run(setup) -> Writeup`."""

EXPERIMENTS = {
    "retrieval-figures": "Figures 3 to 8: loss, attention, and transfer between kinds of input.",
    "sample-complexity": "Theorems 4, 6 and 7, and Lemma 6: error against examples.",
    "label-noise": "Section 3.2: whether cumulative weight withstands label noise.",
    "deflation": "Appendix E: whether deflation returns a consistent set.",
    "segmentation": "Theorem 5: the right delimiters against examples. Shipped tables, or --lm.",
    "delimiters": "Figure 9: accuracy by delimiter. Shipped tables, or your own --pairs and --lm.",
    "formation": "When each role appears in training. Reads shipped tables, or --retrain.",
    "universality": "Verdicts across seeds and shapes. Reads shipped tables, or --retrain.",
    "gradient-descent": "Bai et al.: whether the constructions follow their optimisers.",
    "rates": "Bai et al.: the d/N and s log d/N rates, on the constructions.",
    "regression-curves": "Bai et al.: trained models' errors against their baselines.",
    "algorithm-selection": "Bai et al.: one model for two noise levels, and for two tasks.",
    "pretraining": "Bai et al.: the generalisation gap. Reads shipped tables, or --retrain.",
    "calibration": "The verdict rule on models whose mechanism is known.",
}
"""What each tests. A name's module is the name with underscores, imported only when it runs."""
NEED_TRAINING = ("formation", "universality", "pretraining")
NEED_A_LANGUAGE_MODEL = ("segmentation", "delimiters")
MODULES = {
    "retrieval-figures": "retrieval.trained_attention",
    "regression-curves": "regression.curves",
    "segmentation": "segmentation.success_rate",
    "delimiters": "segmentation.delimiters",
    "sample-complexity": "retrieval.sample_complexity",
    "label-noise": "retrieval.label_noise",
    "deflation": "retrieval.deflation",
    "formation": "retrieval.formation",
    "universality": "retrieval.universality",
    "calibration": "retrieval.calibration",
    "gradient-descent": "regression.gradient_descent",
    "rates": "regression.rates",
    "algorithm-selection": "regression.algorithm_selection",
    "pretraining": "regression.pretraining",
}

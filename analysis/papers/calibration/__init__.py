"""iclprobe's own verdicts, tried on models whose circuit is known."""

from ...theory import Experiment, Theory

THEORY = Theory("calibration", experiments={"calibration": Experiment(f"{__name__}.experiment")})

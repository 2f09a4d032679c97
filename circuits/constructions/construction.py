"""What a named construction provides."""

from abc import abstractmethod
from collections.abc import Mapping

from iclprobe.trained_models.base.settings import Settings
from iclprobe.trained_models.network.model import Model


class Construction(Settings):
    """The parameters that may follow a construction's name."""

    @abstractmethod
    def build(self, name: str) -> Model: ...


Catalogue = Mapping[str, tuple[type[Construction], str]]
"""By name, each construction and a line on what it does."""

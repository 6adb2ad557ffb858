"""Stops a run in which an update has made weights infinite or NaN."""

from collections.abc import Sequence

from anychip.errors import AnychipError
from anychip.layout.placed_model import PlacedModel
from anychip.layout.together import failing_together


class SpoiltWeights:
    """Made before the first update, since a weight may be infinite by design."""

    def __init__(self, models: Sequence[PlacedModel]) -> None:
        self._by_design = {placed: _non_finite(placed) for placed in models if placed.backend.capabilities.real_results}

    @property
    def by_design(self) -> set[str]:
        return set().union(*self._by_design.values())

    def stop_if_any(self) -> None:
        """All ranks call this together. It reads every trained weight, so not in every step."""
        for placed, by_design in self._by_design.items():
            with failing_together(placed.mesh.world, AnychipError):
                if spoilt := sorted(_non_finite(placed) - by_design):
                    remedy = "lower the learning rate"
                    if placed.has_half_precision_weights:
                        remedy = f"set master_weights=True or load the model with dtype=torch.float32, or {remedy}"
                    raise AnychipError(
                        f"An update has spoilt the weights: {len(spoilt)} are not finite, such as {spoilt[0]!r}. No "
                        f"checkpoint holds them. Start again from the last one, and {remedy}."
                    )


def _non_finite(placed: PlacedModel) -> set[str]:
    return set(placed.non_finite_tensors()) & dict(placed.model.named_parameters()).keys()

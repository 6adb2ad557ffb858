"""Dynamic loss scaling, with the rule and the saved state of torch's GradScaler.

GradScaler looks for overflow in one rank's gradients. Here the global gradient norm decides, so that every
rank skips the same steps however the gradients are sharded.
"""


class LossScale:
    def __init__(self) -> None:
        self.scale = 65536.0
        self._growth_interval: float = 2000
        self._good_steps: float = 0

    def update(self, finite: bool) -> None:
        self._good_steps = self._good_steps + 1 if finite else 0
        if not finite:
            self.scale /= 2
        elif self._good_steps >= self._growth_interval:
            self.scale *= 2
            self._good_steps = 0

    def state_dict(self) -> dict[str, float]:
        return {
            "scale": self.scale,
            "growth_factor": 2.0,
            "backoff_factor": 0.5,
            "growth_interval": self._growth_interval,
            "_growth_tracker": self._good_steps,
        }

    def load_state_dict(self, state: dict[str, float]) -> None:
        self.scale = state["scale"]
        self._growth_interval = state["growth_interval"]
        self._good_steps = state["_growth_tracker"]

"""The closing figures of a run, over all its parts. `Trainer` counts from where it resumed."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Totals:
    steps: int = 0
    loss: float = 0.0  # the sum of the steps' losses
    seconds: float = 0.0

    def plus(self, steps: int, loss: float, seconds: float) -> "Totals":
        return Totals(self.steps + steps, self.loss + loss, self.seconds + seconds)

    def metrics(self, samples_per_step: float | None) -> dict[str, float]:
        """Under `Trainer`'s keys. A loop of the user's has no fixed number of samples in a step."""
        rate = self.steps / self.seconds
        samples = {} if samples_per_step is None else {"train_samples_per_second": round(rate * samples_per_step, 3)}
        return {
            "train_runtime": round(self.seconds, 4),
            **samples,
            "train_steps_per_second": round(rate, 3),
            "train_loss": self.loss / self.steps,
        }

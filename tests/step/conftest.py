from tests.devices import device, fresh_trials, fused  # noqa: F401

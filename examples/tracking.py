"""Track 500 targets at once, each with its own irregular time steps and missed detections."""

import numpy as np

from jaxssm import ConstantVelocity, fit

rng = np.random.default_rng(0)
truth = ConstantVelocity(process_noise=0.05, measurement_noise=4.0)
dt = rng.uniform(0.2, 2, (500, 120))  # the time since each track's previous row
states, positions = map(np.stack, zip(*(truth.sample(target, 120, dt[target]) for target in range(500)), strict=True))
detections = np.where(rng.random((500, 120, 1)) < 0.1, np.nan, positions)

model = fit(ConstantVelocity(), detections, inputs=dt).model
print(f"process noise {model.process_noise:.3f}, measurement noise {model.measurement_noise:.2f}")
for name, estimate in (
    ("raw", detections),
    ("filtered", model.filter(detections, dt).mean),
    ("smoothed", model.smooth(detections, dt).mean),
):
    print(f"{name:9}position error {np.sqrt(np.nanmean((estimate[:, 5:, :2] - states[:, 5:, :2]) ** 2)):.2f}")

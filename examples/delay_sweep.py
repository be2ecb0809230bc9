"""How long the delay in transcription must be for Hes1 to oscillate. One run covers them all."""

import jax
import numpy as np

import jaxsim as js

delays = np.array([0, 5, 10, 15, 20, 30])
repeats = 100

run = js.simulate(
    js.load("hes1"),
    np.arange(1500, 2000, 2),  # once the start is forgotten
    key=jax.random.key(0),
    params={"tau": np.repeat(delays, repeats)},
)
protein = run["P"].reshape(len(delays), repeats, -1)
nascent = run.pending("transcribe").reshape(len(delays), -1)

print("delay  mean protein  trough to peak  transcripts under way")
for delay, paths, pending in zip(delays, protein, nascent, strict=True):
    swing = np.ptp(paths, axis=1).mean()
    print(f"{delay:5}  {paths.mean():12.0f}  {swing:14.0f}  {pending.mean():21.1f}")

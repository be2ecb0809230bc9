"""The engine for exact stochastic simulation of a reaction network.

Start at `step`, which is Gillespie's direct method for one replicate. `blocks` and `loop` repeat a
step over many replicates on any device, and `threads` does so in a GPU kernel. `simulation` turns a
call of `simulate` into a job for the driver.
"""

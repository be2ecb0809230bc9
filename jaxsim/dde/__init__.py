"""The engine for delay and ordinary differential equations.

Start at `step`, which attempts one step of one member. `explicit` and `stiff` are its two methods,
`switching` chooses between them, and `past` stores what delays read. `systems` and `mean_field`
turn a model into a `problem`, and `solving` turns a call of `solve` into a job for the driver.
`derivatives` differentiates that, in reverse mode through `adjoint`.
"""

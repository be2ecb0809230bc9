"""Learn an unknown delayed feedback, and its delay, as a neural network of about 4,000 weights.

The data are three runs of the Mackey-Glass equation with a delay of 9. The network is then asked
for a run that it has not seen.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxsim as js

WIDTH, ITERATIONS = 61, 600
TIMES = np.linspace(0, 60, 61)
SEEN, UNSEEN = np.array([0.2, 0.6, 1.4]), np.array([0.9])


def truth(t, y, past, p):
    z = past(9)["x"]
    return {"x": 0.2 * z / (1 + z**10) - 0.1 * y["x"]}


def learnt(t, y, past, p):
    hidden = jnp.tanh(p["w1"] * (past(p["tau"])["x"] - 1) + p["b1"])
    hidden = jnp.tanh(p["w2"] @ hidden + p["b2"])
    return {"x": 0.1 * (p["w3"] @ hidden + 1 - y["x"])}


keys = jax.random.split(jax.random.key(0), 3)
weights = {
    "w1": 3 * jax.random.normal(keys[0], (WIDTH,)),
    "b1": jax.random.normal(keys[1], (WIDTH,)),
    "w2": jax.random.normal(keys[2], (WIDTH, WIDTH)) / WIDTH**0.5,
    "b2": jnp.zeros(WIDTH),
    "w3": jnp.zeros(WIDTH),
    "tau": jnp.array(7.5),
}
known = js.DDE(truth, history={"x": "start"}, params={"start": 1})
model = js.DDE(learnt, history={"x": "start"}, params=weights | {"start": 1})
data, held_out = (js.solve(known, TIMES, params={"start": each})["x"] for each in (SEEN, UNSEEN))


def error(weights, starts, measured):
    found = js.solve(model, TIMES, params=weights | {"start": starts}, method="explicit", rtol=1e-4)
    return jnp.mean((found["x"] - measured) ** 2)


schedule = optax.cosine_decay_schedule(1, ITERATIONS)
optimizer = optax.chain(
    optax.multi_transform(
        {"weight": optax.adam(0.003), "delay": optax.adam(0.03)},
        {name: "delay" if name == "tau" else "weight" for name in weights},
    ),
    optax.scale_by_schedule(schedule),
)


@jax.jit
def train(weights, state):
    loss, gradient = jax.value_and_grad(error)(weights, SEEN, data)
    change, state = optimizer.update(gradient, state)
    return optax.apply_updates(weights, change), state, loss


print(f"{sum(each.size for each in weights.values()):,} weights\niteration  error  delay")
state = optimizer.init(weights)
for iteration in range(ITERATIONS + 1):
    weights, state, loss = train(weights, state)
    if iteration % 100 == 0:
        print(f"{iteration:9}  {loss**0.5:5.3f}  {weights['tau']:5.2f}")
print(f"Error on the run that was not seen: {error(weights, UNSEEN, held_out) ** 0.5:.3f}")

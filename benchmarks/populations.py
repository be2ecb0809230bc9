"""Population fits beside nlmixr2, on two cores, with compilation, from the same starting values.

FOLDER holds Monolix's `theophylline.txt`, and `Bolus_1CPT.csv` and `Oral_1CPT.csv` from
nlmixr2test. The peer needs `Rscript` on the PATH, with nlmixr2. It is timed with each of its two
usual methods, on the equations and on their closed form, and its fits include errors and residuals.
"""

import math
import shutil
import subprocess
import tempfile
from pathlib import Path

from processes import Benchmark, timed

NONMEM_START = {"CL": math.exp(1.6), "V": math.exp(4.5)}
# The file, the rows of it, the starting values and the error model.
CASES = {
    "theophylline": ("theophylline.txt", None, {"CL": 0.05, "V": 0.5, "ka": 1}, "combined1"),
    "run 001": ("Bolus_1CPT.csv", "SD == 1", NONMEM_START, "proportional"),
    "run 026": ("Oral_1CPT.csv", None, NONMEM_START | {"ka": math.exp(0.2)}, "proportional"),
}
SCRIPT = """
suppressMessages(library(nlmixr2))
model <- function() {{
  ini({{ {start}; {sizes} }})
  model({{ {individual}; {equations}; conc ~ {error} }})
}}
rxode2::setRxThreads(2)
table <- read.csv("table.csv")
seconds <- system.time(fit <- nlmixr2(model, table, "{method}", {method}Control(print = 0)))
cat("\\n", seconds[["elapsed"]], exp(fit$theta))
"""


def read(folder, name):
    import pandas

    file, rows, *_ = CASES[name]
    table = pandas.read_csv(Path(folder, file), sep=None, engine="python", na_values=".")
    table = (table.query(rows) if rows else table).rename(columns={"CONC": "DV"})
    return table.filter(["ID", "TIME", "AMT", "DV", "MDV"]).fillna({"AMT": 0})


def jaxsim_fit(folder, name):
    import jax

    import jaxsim as js

    _, _, start, error = CASES[name]
    absorption = [js.Reaction("gut -> A", rate="ka")] * ("ka" in start)
    species = {"gut": 0, "A": 0} if absorption else {"A": 0}
    model = js.Network(species, [*absorption, js.Reaction("A ->", rate="CL / V")], start)
    options = {"dosed": next(iter(species)), "outputs": {"DV": "A / V"}, "error": error}
    options |= {"free": dict.fromkeys(start, (1e-3, 1e4)), "random": list(start)}
    table, key = read(folder, name), jax.random.key(0)
    seconds, found = timed(js.fit_population, model, table, key=key, **options)
    again = timed(js.fit_population, model, table, key=key, **options)[0]
    return {"seconds": seconds, "again": again, "params": found.params}


def nlmixr2_fit(folder, name, method, closed_form):
    _, _, start, error = CASES[name]
    equations = "d/dt(A) <- -CL / V * A; conc <- A / V"
    if "ka" in start:
        equations = "d/dt(gut) <- -ka * gut; " + equations.replace("<- -", "<- ka * gut - ")
    combined = error == "combined1"
    with tempfile.TemporaryDirectory() as scratch:
        table = read(folder, name)
        table.assign(EVID=1 * (table["AMT"] > 0)).to_csv(Path(scratch, "table.csv"), index=False)
        script = SCRIPT.format(
            start="; ".join(f"t{x} <- {math.log(y)}; e{x} ~ 0.15" for x, y in start.items()),
            sizes="b <- 0.3" + "; a <- 1" * combined,
            individual="; ".join(f"{x} <- exp(t{x} + e{x})" for x in start),
            equations="conc <- linCmt()" if closed_form else equations,
            error="add(a) + prop(b) + combined1()" if combined else "prop(b)",
            method=method,
        )
        Path(scratch, "fit.R").write_text(script)
        printed = subprocess.check_output(["Rscript", "fit.R"], cwd=scratch, text=True)
    seconds, *values = map(float, printed.splitlines()[-1].split())
    return {"seconds": seconds, "params": dict(zip(start, values, strict=False))}


def main():
    numbers = list(range(len(CASES)))
    benchmark = Benchmark(__file__, __doc__, [jaxsim_fit, nlmixr2_fit], "FOLDER", numbers)
    has_peer = not benchmark.alone and shutil.which("Rscript")

    def show(tool, found, remark):
        estimates = ", ".join(f"{x} {y:.4g}" for x, y in found["params"].items())
        print(f"  {tool:<28}{found['seconds']:6.1f} s, {remark}: {estimates}", flush=True)

    for name in (list(CASES)[number] for number in benchmark.numbers):
        print(name)
        whole, own = timed(benchmark.measure, jaxsim_fit, benchmark.path, name, cores=2)
        show("jaxsim", own, f"{own['again']:.1f} again, {whole - own['again']:.1f} with imports")
        for method in ("saem", "focei") if has_peer else ():
            for closed_form in (False, True):
                request = benchmark.path, name, method, closed_form
                found = benchmark.measure(nlmixr2_fit, *request, cores=2)
                ratio = f"{found['seconds'] / own['seconds']:.1f} times as long"
                show(f"nlmixr2 {method}{', closed form' * closed_form}", found, ratio)


if __name__ == "__main__":
    main()

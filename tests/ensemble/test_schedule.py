"""An idle core takes over rows from a busy one."""

import threading

import jax
import numpy as np
import pytest
from ensembles import KEY

import jaxsim as js
from jaxsim import lattice as lt
from jaxsim.ensemble import chunks, driver
from jaxsim.ensemble.schedule import Piece, WorkQueue

FINE = np.zeros(0, np.int32)


def test_only_rows_that_were_not_started_are_given_away():
    schedule = WorkQueue([Piece(0, 1000), Piece(1000, 2000)], 2000, [], slots=2, lanes=100)
    schedule.fill(pieces := [None, None])
    cheap, costly = pieces
    schedule.report(costly, True, 10.5, FINE)
    assert costly.stop == 2000
    schedule.finish(cheap)
    schedule.report(costly, True, 200.5, FINE)
    assert schedule.fill(pieces := [None]) == [True]
    assert (costly.stop, pieces[0].start, pieces[0].stop) == (1600, 1600, 2000)
    schedule.finish(pieces[0])
    schedule.report(costly, True, 401.0, FINE)
    assert (costly.stop, schedule.done()) == (1600, 1801)


@pytest.mark.slow
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="an accelerator runs a chunk at once")
@pytest.mark.parametrize("lattice", [False, True], ids=["network", "lattice"])
def test_a_sweep_sorted_by_cost_is_shared_out_and_unchanged(lattice, monkeypatch):
    if lattice:
        rules = [lt.Phase([lt.Move("a", prob=1)], repeat=200)]
        model = lt.Model(lt.Grid((30, 30)), {"a": 1}, phases=rules)
        given = {"initial": {"a": np.repeat([1, 400], 16)}}
    else:
        model = js.Network({"a": 0}, [js.Reaction("-> a", rate="k")], {"k": 1})
        given = {"params": {"k": np.repeat([1, 600], 1024)}}
    pieces, finish, report, idle = [], WorkQueue.finish, WorkQueue.report, threading.Event()

    def finish_and_note(queue, piece):
        finish(queue, piece)
        pieces.append(piece)
        idle.set()

    def report_once_a_core_is_idle(queue, piece, *progress):
        """Or a busy machine could let the costly rows end before the cheap ones."""
        assert piece.start == 0 or idle.wait(60)
        report(queue, piece, *progress)

    monkeypatch.setattr(WorkQueue, "finish", finish_and_note)
    monkeypatch.setattr(WorkQueue, "report", report_once_a_core_is_idle)
    monkeypatch.setattr(chunks, "_CPU_SLICE_SECONDS", 1e-3)
    for save in ("paths", "moments"):
        datasets = []
        for cores in (1, 2):
            pieces.clear()
            idle.clear()
            monkeypatch.setattr(driver, "cores", lambda cores=cores: cores)
            datasets.append(js.simulate(model, [10], key=KEY, save=save, **given).to_xarray())
        assert datasets[0].identical(datasets[1]) and len(pieces) > 2

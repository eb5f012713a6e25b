"""Ops that are run by PyTensor, one point at a time."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from differential import check_function, check_model, run
from pytensor.compile.ops import wrap_py
from pytensor.scan import until

from pymc_laplace.graph.model import ModelGraph


def test_a_loop_that_stops_itself():
    def halvings(x):
        path = pytensor.scan(
            lambda s: (s / 2, until(s < 1)), outputs_info=[x], n_steps=20, return_updates=False
        )
        return [path[-1], path.shape[0]]

    check_function(halvings, np.array(11.0))


def test_pymcs_differential_equation():
    decay = pm.ode.DifferentialEquation(
        lambda y, t, rate: -rate[0] * y[0], times=[0.5, 1.5], n_states=1, n_theta=1
    )
    with pm.Model() as model:
        pm.Normal("y", decay(y0=[2.0], theta=[pm.LogNormal("rate")]), observed=[[1.2], [0.4]])
    check_model(model, spreads=(0.2,), second=False)


def test_an_op_that_fails_far_from_the_start_rejects_the_point():
    @wrap_py(itypes=[pt.dscalar], otypes=[pt.dvector])
    def roots(x):
        if x < -1:
            raise ValueError("no solution")
        return np.sqrt(x + np.array([1.0, 4.0]))

    with pm.Model() as model:
        solved = roots(pm.Normal("x"))
    graph = ModelGraph(model, np.random.default_rng(0))
    (values,) = run(graph, graph.express([solved]), np.array([[-2.0, 0.0]]))
    np.testing.assert_array_equal(values, [[np.nan, 1], [np.nan, 2]])

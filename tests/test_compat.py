"""What the package assumes of PyMC and PyTensor, beyond their documented behaviour."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.op import RandomVariable
from scipy import stats

from pymc_laplace import compat
from pymc_laplace.backend.tracing import evaluate
from pymc_laplace.graph.checks import is_check
from pymc_laplace.graph.model import ModelGraph


def test_a_distribution_can_be_defined_by_registering_its_op():
    class PositiveRV(RandomVariable):
        name, signature, dtype = "positive", "()->()", "float64"

    compat.register_log_density(PositiveRV)(lambda op, values, rng, size, a, **_: -a * values[0])
    compat.register_support_point(PositiveRV)(lambda op, rv, rng, size, a: 1 / a)
    compat.register_default_transform(PositiveRV)(lambda op, rv: pm.distributions.transforms.log)
    _, rv = PositiveRV()(4.0, rng=pt.random.shared_rng(seed=0), return_next_rng=True)
    with pm.Model() as model:
        model.register_rv(rv, "x")
    graph = ModelGraph(model, np.random.default_rng(0))
    (density,) = evaluate([graph.priors["x"]], {graph.inputs[0]: graph.start[0]})
    assert [graph.start[0], density] == pytest.approx([np.log(0.25), np.log(0.25) - 1])


def test_default_transforms_are_those_that_a_model_gives():
    with pm.Model() as model:
        variables = [pm.Normal("a"), pm.HalfNormal("b"), pm.Uniform("c"), pm.Dirichlet("d", [1, 1])]
    for rv in variables:
        assert type(compat.default_transform(rv)) is type(model.rvs_to_transforms[rv])


def test_a_distributions_own_density_is_checked_and_never_derived():
    density = compat.own_log_density(pm.Gamma.dist(2, 3), pt.constant(0.7, dtype="float64"))
    assert evaluate([density], {}) == [pytest.approx(stats.gamma(2, scale=1 / 3).logpdf(0.7))]
    assert any(is_check(v.owner.op) for v in ancestors([density]) if v.owner)
    with pytest.raises(NotImplementedError):
        compat.own_log_density(pt.exp(pm.Normal.dist()), pt.constant(0.7))


def test_index_variables_unflatten_to_the_index_that_was_written():
    node = pt.tensor3()[1:5:2, np.array([0, 2]), :4].owner
    values = [value.tolist() for value in evaluate(node.inputs[1:], {})]
    index = compat.unflatten_index_variables(values, node.op.idx_list)
    assert index == (slice(1, 5, 2), [0, 2], slice(4))


def test_ifelse_takes_its_condition_and_then_each_branch():
    condition, a, b, c, d = pt.iscalar(), *pt.dscalars(4)
    node = pytensor.ifelse(condition, [a, b], [c, d])[0].owner
    assert isinstance(node.op, compat.IfElse)
    assert node.inputs == [condition, a, b, c, d]


def test_a_scan_lists_its_steps_sequences_states_lengths_and_other_inputs():
    x, start, a = pt.constant(np.arange(4.0)), pt.constant(np.float64(7)), pt.dscalar()
    _, mapped = pytensor.scan(
        lambda x, s, a: [s + x, a * s], [x], [start, None], [a], return_updates=False
    )
    *counted, other = mapped.owner.inputs
    steps, sequence, buffer, length = evaluate(counted, {})
    assert (steps, sequence.tolist(), len(buffer), buffer[0], length) == (4, [0, 1, 2, 3], 5, 7, 4)
    assert other is a


def test_building_graphs_restores_the_flags():
    before = pytensor.config.cxx, pytensor.config.traceback__limit
    with pytest.raises(KeyError), compat.building_graphs():
        assert not pytensor.config.cxx
        raise KeyError
    assert (pytensor.config.cxx, pytensor.config.traceback__limit) == before

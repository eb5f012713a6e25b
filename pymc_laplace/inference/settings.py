"""The constants of the inference, each with its reason or its source."""

import numpy as np

# The standard of accuracy, from which the samplers' thresholds follow.

#: The most that a mean may be off, in posterior sd, or an sd, as a share.
LIMIT = 0.1
#: The default number of draws. Other numbers are held to the same effective share.
DRAWS = 4000
#: What the limit leaves for bias, after 3.8 standard errors of that many independent draws.
BIAS = 0.04
#: The chance that Monte Carlo error takes any quantity past the limit less half of that.
RISK = 0.003
#: An effective share at which that chance is 1e-4 a quantity. No stage is asked for more.
ENOUGH_SHARE = 0.6
#: The least effective size and largest R-hat of usable NUTS draws (Vehtari and others, 2021).
LEAST_ESS, MOST_R_HAT = 400, 1.05
#: Importance weights with a heavier tail have no usable mean (Vehtari and others, 2024).
MOST_PARETO_K = 0.7
#: Diagnostics need this many draws, however few are kept.
FEWEST_DRAWS = 1000
#: Mass under exp(-7), or 0.1%, moves no 5% quantile.
NEGLIGIBLE = 7.0
#: A far mode can dominate a variance, so it is kept if it would get half a draw.
FAINTEST = np.log(2 * DRAWS)
#: A point this far below the mode matters only on a ridge some 100,000 sd long.
DEEPEST = 6 * NEGLIGIBLE
#: Standard errors that set an estimate apart from noise, about 1% of the time by chance.
SIGNIFICANT = 2.5
#: The skewness, over √2, that moves a 5% quantile by the limit (Cornish and Fisher, 1937).
MOST_ROUGHNESS = 0.25
#: Past this standard error, that of an evidence is itself unreliable.
MOST_EVIDENCE_ERROR = 1.0

# Floating point.

#: The relative error of a long sum in double precision.
ROUNDING = 1e-13
#: With a unit diagonal, a pivot this small is rounding error.
SMALLEST_PIVOT = 10 * ROUNDING
#: Near the cube and fourth roots of machine precision, where first and second differences are best.
DIFFERENCE_STEP, CURVATURE_STEP = 1e-5, 1e-4
#: A distance, in sd, over which any smooth density is quadratic and any transform linear.
NEARBY = 1e-3

# Optimisation. Decrements are squared distances from the mode, in sd.

CONVERGED, NEARLY_CONVERGED = 1e-9, 1e-5
#: How near, in sd, a block's mode is found: for a value, and for differences of values.
ROUGHLY, CLOSELY = 0.03, 1e-5
#: Sufficient increase, and the pairs that L-BFGS keeps (Nocedal and Wright, 2006).
ARMIJO, LBFGS_MEMORY = 1e-4, 6
#: From what rounding error needs up to what any finite matrix does.
DAMPINGS = (0, 1e-9, 1e-5, 1e-3, *(0.03 * 4.0 ** np.arange(40)))
#: Limits that only a search with no mode to find should reach.
NEWTON_STEPS, INNER_STEPS, CLIMB_STEPS = 200, 40, 50
#: The step of a marginal's differences, in sd; their error is about its square.
MARGINAL_STEP = 0.05
#: A step is rescaled so many times, by at most this factor up and its fourth power down.
RESCALINGS, MOST_GROWTH = 4, 3.0
#: Directions that estimate a trace; the error of a mode is then under half an sd.
TRACE_PROBES = 4

# Exploration (after Raftery and Bao, 2010).

#: The fewest and most prior draws, climbs and points in a scan. The fewest climbs miss a basin of
#: half the prior's mass 0.4% of the time, before its mirror image is tried.
PRIOR_DRAWS, CLIMBS, FEWEST_CLIMBS, SCAN = (128, 4000), 24, 8, (24, 256)
#: A third of the draws are spread so much wider, to reach where the prior has fallen by `FAINTEST`.
INFLATION = 1.7
#: In more dimensions than this, even the most prior draws leave over an sd between neighbours.
COVERED_SIZE = 4
#: A marginal in a log scale is a sum of logistic-like steps, which a few points trace.
SCALE_SCAN = 4
#: Limits on the rounds of search, on climbs that repeat a mode in one, and on the modes.
SEARCHES, REPEATS, MOST_MODES = 60, 4, 150
#: Chains cross a valley this deep on one move in ten, so it parts no modes.
VALLEY = 2.3
#: A point is an outlier if it is this many times as far as a normal would have it.
FAR = 2.0
#: A density still high this many sd out, under a flat prior, is improper.
ENDLESS = 1e3

# Transforms. Any value gives an exact change of variables; these only affect speed.

#: Where a transform turns from its shape in the bulk to that in the tails, in sd.
KNEE = 2.0
#: Short of 1, at which a skewed coordinate would fold over.
MOST_SKEW = 0.7
#: Where tails are inspected, in sd, and the ratio of falls there and halfway that is under an
#: exponential's 2.
TAIL_DISTANCE, LEVELLING = 12.0, 1.85
#: Where a block is solved along each hyperparameter, in sd, round by round, and between two.
KNOTS, CORNER = ((2.0,), (1.0, 3.2, 5.0), (8.0, 13.0, 20.0)), 1.5
#: The bend in a block's log sds, over two sd of a hyperparameter, that a parabola follows.
GENTLE = 0.12
#: A pattern of change in a factor is followed if it moves a draw by this many sd in all.
NOTICEABLE, MOST_PATTERNS = 0.25, 6

# Sampling.

#: Mirrored pairs in the check of a normal: enough for Pareto k's 25 points, usual, and most.
PAIRS = 13, 128, 400
#: Rounds in which a transform is refitted. Each about squares the error, so few are of use.
ROUNDS = 6
#: Log weights with a larger variance leave under a fifth of the draws effective.
MOST_WEIGHT_VARIANCE = 1.6
#: Degrees of freedom and draws of a new component (Raftery and Bao, 2010).
COMPONENT_NU, COMPONENT_DRAWS = 5.0, 500
#: The most proposals a draw: in many dimensions, in few, and in those that the prior covers.
PROPOSALS = 5, 15, 50
#: A weight with this share of an estimate's variance marks a region that the mixture lacks.
OUTLIER_SHARE = 0.03
#: The acceptance that chains aim for, and the energy error that is a divergence, as in Stan.
ACCEPTANCE, DIVERGENT_ENERGY = 0.8, 1000.0
#: The share of moves that may diverge, and the higher acceptances that NUTS then tries.
MOST_DIVERGENCE, CAUTIOUS_ACCEPTANCES = 0.01, (0.95, 0.99)
#: Times the fourth root of the dimension, the longest leapfrog step that suits a normal.
LEAPFROG_STEP = 1.3
#: The fewest and most chains: enough to adapt from, and few enough that each can be long.
CHAINS = 32, 200
#: The weight of the last metric in the next, and the most directions in which a large one is dense.
METRIC_PRIOR, METRIC_RANK = 0.02, 16
#: The most warm-up windows, and the moves in the first.
WINDOWS, FIRST_WINDOW = 8, 3
#: Gradients a draw: what chains need on a nearly normal density, and what NUTS does on a hard one.
EASY_GRADIENTS, HARD_GRADIENTS = 8, 500

# Costs, in passes over one number, which take a nanosecond or less.
# They order the stages, and never change the standard.

NUMPY_CALL, LAPACK_CALL, NUTS_CALL = 1e3, 2e4, 2e4
#: Multiply-adds a nanosecond in a matrix product.
BLAS_SPEED = 10.0
#: What nobody notices, what is quick beside compiling a model, and a pass over data on disk.
INSTANT, QUICK, SLOW_CALL = 2e7, 5e8, 5e7
#: A batch is shared between threads once its arithmetic is this many times the calls' overhead.
WORTH_THREADS = 12
#: Numbers in an array that stays in cache, and in one that is still safe to hold.
IN_CACHE, IN_MEMORY = 100_000, 8_000_000
#: Shorter batches leave vector instructions idle.
SHORTEST_BATCH = 16
#: Sizes past which the work that grows with their square outweighs its gain: corners in a design,
#: local curvatures for a mixture, a marginal's curvature, and a curvature at each Newton step.
CORNER_SIZE, MIXTURE_SIZE, MARGINAL_SIZE, QUASI_NEWTON_SIZE = 8, 40, 64, 300
#: A dense curvature and its factors take 48 bytes × size², which is 4.8 GB here.
MAX_DENSE_SIZE = 10_000

"""The slots and kinds of a row: how a model is described to both back ends."""

# A row's slots. Its predictor is u = OFFSET + sum over d of (LOADING + d) * b[d], and it adds
# WEIGHT * g(u) to the log integrand. The other four slots are the arguments of g.
OFFSET, WEIGHT, VALUE, EXTRA, FIRST, SECOND, LOADING = range(7)
# Kinds of row, in the order in which they are stored.
EXPOSURE = 0  # g(u) = -exp(u): a time node of a cumulative hazard
FAMILY = 1  # g is a family's log density
CURVED = 2  # in the kernel: an EXPOSURE or an EVENT with a curve, or one of that curve's inputs
FORECAST = (
    3  # no part of the integrand: a direction of b that a prediction reads, and so needs nodes
)
EVENT = 4  # g(u) = u
NORMAL = 5  # u is a residual with sd FIRST; the row stands for EXTRA values
SERIAL = 6  # NORMAL, with correlation exp(-VALUE / SECOND) to the row before

# The operations of a curve. Each takes x and y from earlier ones, and constants k and m.
INPUT = 0  # the predictor of the input whose number is in place of x
AFFINE = 1  # k x + m
ADD, MULTIPLY, RECIPROCAL, EXP, LOG, SOFTPLUS = range(2, 8)
RAMP = 8  # max(x, 0). To place nodes, its corner is rounded over a width of k.

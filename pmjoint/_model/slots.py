"""The slots and kinds of a row: how a model is described to both back ends."""

# A row's slots. Its predictor is u = OFFSET + sum over d of (LOADING + d) * b[d], and it adds
# WEIGHT * g(u) to the log integrand. The other four slots are the arguments of g.
OFFSET, WEIGHT, VALUE, EXTRA, FIRST, SECOND, LOADING = range(7)
# Kinds of row, in the order in which they are stored.
EXPOSURE = 0  # g(u) = -exp(u): a time node of a cumulative hazard
FAMILY = 1  # g is a family's log density
FORECAST = 2  # a time node after the landmark, which is no part of the integrand
EVENT = 3  # g(u) = u
NORMAL = 4  # u is a residual with sd FIRST; the row stands for EXTRA values
SERIAL = 5  # NORMAL, with correlation exp(-VALUE / SECOND) to the row before

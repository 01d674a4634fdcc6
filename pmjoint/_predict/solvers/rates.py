"""Evaluates hazards at the time nodes of one unit, with a draw of the parameters in each lane."""

from typing import NamedTuple

from ..._kernel.curved import operate
from ..._model import slots
from ..._simd.compilation import routine
from ..._simd.lanes import WIDTH, Table, exp, lanes, part, table
from ..._simd.matrices import fill
from ..._typing import Floats, Ints

# Columns of `RateTable.terms`. A term adds its column times draw[FIRST] * draw[SECOND] to one
# PLACE: a predictor's offset, or its loading on one effect. If LEVEL is not -1, that column of
# `levels` is added to SECOND.
PLACE, FIRST, SECOND, LEVEL = range(4)
# Columns of `RateTable.rates`. The inputs of a rate's curve are the predictors after its own.
PREDICTOR, CURVE_START, CURVE_STOP = range(3)


class RateTable(NamedTuple):
    """Hazards times the weights of time nodes. Each rate has a row for each node."""

    columns: Floats  # (rows, terms)
    terms: Ints  # (terms, 4)
    levels: Ints  # (units, any)
    weights: Floats  # (rows, rates)
    rates: Ints  # (rates, 3)
    operations: Ints  # (any, 3): the code and the arguments of each operation of the curves
    constants: Floats  # (any, 2)
    bounds: Ints  # (units, steps + 1): the first row of each step in time
    q: int  # the number of effects
    places: int  # predictors times (1 + q)
    most_rows: int  # of one unit

    @property
    def memory_size(self) -> int:
        """The cells of work space that `expand` and `evaluate` need."""
        by_row = self.places + len(self.rates)
        return len(self.terms) + len(self.operations) + self.most_rows * by_row


@routine
def values_of(rates: RateTable, memory: Floats) -> Table:
    """View what `evaluate` writes, shape (rows, rates). Rows count from the unit's first."""
    start = len(rates.terms) + len(rates.operations) + rates.most_rows * rates.places
    return part(table(memory), start, len(rates.rates))


@routine
def _predictors_of(rates: RateTable, memory: Floats) -> Table:
    return part(table(memory), len(rates.terms) + len(rates.operations), rates.places)


@routine
def expand(rates: RateTable, unit: int, draws: Floats, lane_draws: Ints, memory: Floats) -> None:
    """Write each predictor's offset and loadings at the unit's rows, which hold for every b."""
    terms, coefficients, predictors = rates.terms, table(memory), _predictors_of(rates, memory)
    for t in range(len(terms)):
        level = rates.levels[unit, terms[t, LEVEL]] if terms[t, LEVEL] >= 0 else 0
        for lane in range(WIDTH):
            draw = lane_draws[lane]
            memory[t, lane] = draws[draw, terms[t, FIRST]] * draws[draw, terms[t, SECOND] + level]
    first = rates.bounds[unit, 0]
    count = rates.bounds[unit, -1] - first
    fill(predictors, count * rates.places, 0.0)
    for j in range(count):
        for t in range(len(terms)):
            column = rates.columns[first + j, t]
            if column != 0.0:
                predictors[j, terms[t, PLACE]] += column * coefficients[t]


@routine
def evaluate(rates: RateTable, unit: int, effects: Table, memory: Floats) -> None:
    """Write each rate at each of the unit's rows, given b."""
    predictors, values = _predictors_of(rates, memory), values_of(rates, memory)
    registers, first, q = part(table(memory), len(rates.terms), 1), rates.bounds[unit, 0], rates.q
    for a in range(len(rates.rates)):
        own = rates.rates[a, PREDICTOR] * (1 + q)
        start, stop = rates.rates[a, CURVE_START], rates.rates[a, CURVE_STOP]
        for j in range(rates.bounds[unit, -1] - first):
            u = predictors[j, own]
            for d in range(q):
                u += predictors[j, own + 1 + d] * effects[d]
            for i in range(start, stop):
                code, x, y = rates.operations[i, 0], rates.operations[i, 1], rates.operations[i, 2]
                if code == slots.INPUT:
                    place = own + (1 + x) * (1 + q)
                    value = predictors[j, place]
                    for d in range(q):
                        value += predictors[j, place + 1 + d] * effects[d]
                else:
                    k, m = lanes(rates.constants[i, 0]), lanes(rates.constants[i, 1])
                    value = operate(code, registers[x], registers[y], k, m, 0.0)[0]
                registers[i - start] = value
            if stop > start:
                u += registers[stop - start - 1]
            values[j, a] = rates.weights[first + j, a] * exp(u)

from advmimo.experiments.results import reporting_of
from advmimo.results import Results


def typed(results, task=None):
    return Results.read(results, reporting_of(results, task))

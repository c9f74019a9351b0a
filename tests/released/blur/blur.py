from jaxfit.studies.ring import load_ring
from jaxfit.studies.study import Study, column, grid


def plan(options):
    resolutions = options.numbers("resolutions")
    ring = load_ring(options, resolutions)

    def measure(resolution_A):  # one point; returns its rows
        return [{"peak": float(ring.density(resolution_A).values_zyx.max())}]

    return Study(grid(resolution_A=resolutions), measure, ring.label, ring.inputs)


def report(rows, figure):  # sees only the CSV; returns the summary
    figure.subplots().plot(column(rows, "resolution_A"), column(rows, "peak"))
    return [{"highest_peak": max(column(rows, "peak"))}]

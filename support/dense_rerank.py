"""k-reciprocal re-ranking as its paper defines it, on dense matrices: the tests' reference and the baseline."""

import numpy as np


def dense_distances(queries, gallery, k1=20, k2=6, weight=0.3, skip_zeros=False):
    """With `skip_zeros`, the Jaccard sums read only the columns that a query has: the fastest dense form found."""
    points, count = np.concatenate([queries, gallery]), len(queries)
    distance = 2 - 2 * (points @ points.T)
    distance /= distance.max(1, keepdims=True)
    order = np.argsort(distance, axis=1)

    def reciprocal(point, k):
        near = order[point, : k + 1]
        return set(near[(order[near, : k + 1] == point).any(1)].tolist())

    halves = [reciprocal(point, round(k1 / 2)) for point in range(len(points))]
    encoding = np.zeros_like(distance)
    for point in range(len(points)):
        core = reciprocal(point, k1)
        members = sorted(core.union(*(halves[m] for m in core if 3 * len(halves[m] & core) > 2 * len(halves[m]))))
        weights = np.exp(-distance[point, members])
        encoding[point, members] = weights / weights.sum()
    encoding = np.stack([encoding[near].mean(0) for near in order[:, :k2]])

    by_column, shared = np.ascontiguousarray(encoding[count:].T), []
    for row in encoding[:count]:
        columns = row > 0 if skip_zeros else slice(None)
        shared.append(np.minimum(by_column[columns], row[columns, None]).sum(0))
    # Rows sum to 1, so the sum of the maxima is 2 minus that of the minima.
    return (1 - weight) * (1 - np.divide(shared, np.subtract(2, shared))) + weight * distance[:count, count:]

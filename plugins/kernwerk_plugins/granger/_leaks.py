"""Which significant edges are links, and what explains the others.

A cause can help to predict an effect that it does not touch. The gain then leaks through an imperfect
control: a mediator that is measured with noise or too seldom, or a driver that was not measured. Each guard
says how much of an edge such a leak could make, and the rest is tested again.

A low-rank plus sparse model of the coefficients removes a hidden driver as well, but takes a measured hub for
one. A full state-space likelihood also removes the leak of a very noisy mediator, but takes seconds for three
nodes, and selects mostly false edges on a chain that is sampled at every third step.

All matrices are (causes, effects) in NumPy, and all strengths are partial correlations.
"""

from dataclasses import dataclass

import numpy as np

from kernwerk_plugins.granger._design import Design, possible_edges
from kernwerk_plugins.granger._measurement import doubtful_edges, noise_p_values
from kernwerk_plugins.granger._same_step import SameStepTests
from kernwerk_plugins.granger._significance import EdgeTests, q_values

#: How the reason starts for an edge whose direction smoothing has put in doubt.
SMOOTHING = "the smoothing of "
# The bounds below are exact for linear edges only. Elsewhere a leak is credited with at most this, since a
# larger product joins nearly deterministic series. It was set on simulated chains and Lorenz-96 systems.
_MAX_LEAK = 0.15
# A cause is the sole leader of some nodes if it leads them so many times as much as three in four of them do.
_SOLE_LEAD = 10
# It keeps a covariance invertible.
_RIDGE = 1e-6
# The median size of a standard normal value.
_MEDIAN_Z = 0.6745
# A pair of which no guard explains this share was barely significant, and fell with those that are explained.
_CHANCE_SHARE = 0.05


@dataclass(frozen=True)
class Verdicts:
    significant: np.ndarray
    selected: np.ndarray
    #: For a pair that is significant but not selected, a few words on why. Otherwise empty.
    reasons: np.ndarray
    #: The share of each pair's strength that no leak explains.
    unexplained: np.ndarray


def judge(
    design: Design, edges: EdgeTests, same_step: SameStepTests, roughness: np.ndarray, fdr: float
) -> tuple[Verdicts, Verdicts]:
    """The verdicts on the edges, and on the links within a step, which stand above the diagonal."""
    graph = _Graph(design, edges, same_step, fdr)
    return _judge_edges(graph, roughness), _judge_links(graph)


class _Graph:
    """The significant edges and same-step links, with the paths and the crowds that they form."""

    def __init__(self, design: Design, edges: EdgeTests, same_step: SameStepTests, fdr: float) -> None:
        from scipy.sparse.csgraph import connected_components

        self.design, self.evidence, self.fdr, self.names = design, edges.evidence, fdr, [*design.panel.nodes]
        self.possible, self.pairs = possible_edges(design), np.triu(np.ones((design.nodes,) * 2, bool), 1)
        partial, self.plain_p_values = same_step.p_values.numpy(), same_step.plain_p_values.numpy()
        # Two causes of one effect are correlated given that effect, but not without it.
        self.link_p_values = np.maximum(partial, self.plain_p_values)
        self.is_edge = q_values(edges.p_values.numpy(), self.possible) <= fdr
        self.is_link, self.is_plain_link = (
            q_values(p, self.pairs) <= fdr for p in (partial, self.link_p_values)
        )
        self.are_twins = np.zeros_like(self.pairs)
        for nodes in edges.twins:
            self.are_twins[np.ix_(nodes, nodes)] = True
        #: The strengths, with 0 for the pairs that are not significant.
        self.lagged = np.where(self.is_edge, edges.evidence.strengths.numpy(), 0)
        self.same_step = np.where(self.is_plain_link | self.is_plain_link.T, same_step.strengths.numpy(), 0)
        self._correlations = same_step.plain_strengths.nan_to_num().numpy()
        #: What the strongest path through one other node could leak, and that node.
        self.leaks, self.middles = self._find_paths()
        #: A number for each node, which it shares with those whose innovations go with its own.
        self._crowd_of = connected_components(self.plain_p_values * self.pairs.sum() <= fdr)[1]

    def _find_paths(self) -> tuple[np.ndarray, np.ndarray]:
        """Noise on a node m leaves a partial correlation of up to ρ(x, m) · ρ(m → y) between x and y.

        That holds whether m lies between the two or drives both. If both legs also act within a step, the
        series are sampled too seldom, and the path can pass on as much as its weaker leg. A direct link would
        then show within the step too.
        """
        lagged, signs = self.lagged, self.evidence.signs.numpy()
        forward, fast = _combine(lagged, self.same_step), np.where(lagged > 0, self.same_step, 0)
        joined = np.minimum(_combine(lagged, lagged.T, self.same_step), self._most_joined())
        leaks, middles = np.zeros(joined.shape), np.zeros(joined.shape, int)
        for x in np.flatnonzero(joined.any(1)):
            m = np.flatnonzero(joined[x])
            first, own = lagged[x, m, None], lagged[x]
            # Only what is stronger than an edge can explain it, or two would explain each other away.
            explains = (forward[m] > forward[x]) & ((lagged[m] > 0) | (first == 0) | (first > own))
            # A chain of linear edges passes its own sign on.
            is_chain = (first > 0) & (lagged[m] > 0) & (self.same_step[x, m, None] + self.same_step[m] == 0)
            explains &= ~(is_chain & (signs[x, m, None] * signs[m] * signs[x] < 0))
            is_fast = np.minimum(fast[x, m, None], fast[m]) > 2 * self.same_step[x]
            weaker_leg = np.minimum(forward[x, m, None], forward[m])
            each = np.where(is_fast, weaker_leg, joined[x, m, None] * forward[m] * explains)
            leaks[x], middles[x] = each.max(0), m[each.argmax(0)]
        return leaks, middles

    def _most_joined(self) -> np.ndarray | float:
        """With one lag, a series can only stand in for another as far as their values correlate."""
        design, is_linear = self.design, self.evidence.is_nonlinear.numpy() == 0
        if len(design.lags) > 1 or len(design.effect) > design.nodes:
            return 1.0
        values = design.y.cpu().numpy()
        precision = np.linalg.inv(values.T @ values / len(values) + _RIDGE * np.eye(design.nodes))
        scales = np.sqrt(precision.diagonal())
        return np.where(is_linear & is_linear.T, np.abs(precision) / scales / scales[:, None], 1)

    def direct_shares(self) -> tuple[np.ndarray, np.ndarray]:
        """What the other nodes' present leaves of each edge, and which causes are sole leaders.

        That present also takes away what one cause does to many correlated effects. It points to a hidden
        driver only if other nodes lead in the same way. A sole leader answers just to its stronger edges.
        """
        shares, is_sole = self.evidence.direct_shares.numpy().copy(), np.zeros(self.design.nodes, bool)
        leads = np.square(self.evidence.strengths.numpy() * (1 - shares)) * self.possible
        for cause in np.flatnonzero(self.lagged.any(1)):
            crowd = self._crowd_of == self._crowd_of[leads[cause].argmax()]
            totals = leads[:, crowd].sum(1)
            rivals = totals[crowd & (np.arange(len(crowd)) != cause)]
            is_sole[cause] = not len(rivals) or totals[cause] > _SOLE_LEAD * np.quantile(rivals, 0.75)
            if is_sole[cause]:
                effects = np.flatnonzero(self.lagged[cause])
                own = self.lagged[cause, effects]
                through = self._correlations[np.ix_(effects, effects)] * own[:, None] * (own[:, None] > own)
                shares[cause, effects] = np.maximum(shares[cause, effects], 1 - through.max(0) / own)
        return shares, is_sole

    def crowding(self, p_values: np.ndarray, tested: np.ndarray) -> np.ndarray:
        """Efron's empirical null: how many times chance the median z in a pair's crowd is, at the least."""
        from scipy.special import bdtrik

        found = np.ones(p_values.shape)
        members = (self._crowd_of == label for label in np.flatnonzero(np.bincount(self._crowd_of) > 2))
        for crowd in (np.ones_like(tested), *(np.outer(each, each) for each in members)):
            z = np.sort(_z(p_values[tested & crowd]))
            rank = np.ceil(bdtrik(0.05, len(z), 0.5))  # The lower end of the median's interval.
            if rank > 0:
                found[crowd] = np.fmax(found[crowd], z[int(rank) - 1] / _MEDIAN_Z)
        return found

    def describe_path(self, first: int, last: int) -> str:
        def arrow(start: int, end: int) -> str:
            there, back = self.lagged[start, end], self.lagged[end, start]
            return "–" if there == back == 0 else "→" if there >= back else "←"

        middle = self.middles[first, last]
        steps = (
            self.names[first],
            arrow(first, middle),
            self.names[middle],
            arrow(middle, last),
            self.names[last],
        )
        return "the path " + " ".join(steps)


def _judge_edges(graph: _Graph, roughness: np.ndarray) -> Verdicts:
    """Find the share of each significant edge that no leak explains, test it, and say why an edge fails."""
    evidence, significant, names = graph.evidence, graph.is_edge, graph.names
    p_values, (direct, is_sole_leader) = evidence.p_values.numpy(), graph.direct_shares()
    is_nonlinear, own = evidence.is_nonlinear.numpy() > 0, np.maximum(graph.lagged, 1e-9)

    # A hidden driver makes most pairs look related, in the same step too. A dense graph does only the first.
    crowding = np.minimum(
        graph.crowding(p_values, graph.possible), graph.crowding(graph.plain_p_values, graph.pairs)
    )
    # A path has to explain the whole pair, so the reverse edge and the same step count with the edge.
    leaks = graph.leaks.clip(max=np.where(is_nonlinear, _MAX_LEAK, 1))
    by_path = leaks / np.maximum(_combine(direct * own, graph.lagged.T, graph.same_step), 1e-9)
    # Noise on a cause makes an edge back, and correlates the two in the same step.
    by_reverse = (graph.lagged.T * graph.same_step).clip(max=_MAX_LEAK) / own
    is_mutual = (significant.T | graph.are_twins) & ~(is_nonlinear | is_nonlinear.T & significant.T)
    of_noise = noise_p_values(graph.design, significant & is_mutual & graph.possible.T, significant)
    is_doubtful = doubtful_edges(roughness, significant, is_nonlinear) & graph.possible.T

    unexplained = (direct - np.maximum(direct * by_path, by_reverse)).clip(0) * ~is_doubtful
    guarded = np.max([p_values, _p_value(_z(p_values) * direct / crowding), of_noise], 0)
    z = evidence.z_values.numpy() / crowding
    selected = _select(guarded, z, unexplained, significant, graph.possible, graph.fdr)

    reasons = np.full(selected.shape, "", object)
    for cause, effect in np.argwhere(significant & ~selected):
        edge = cause, effect
        driver = f"a stronger edge from {names[cause]}" if is_sole_leader[cause] else "a hidden driver"
        shares = {
            graph.describe_path(*edge): by_path[edge],
            f"noise in {names[effect]}": max(by_reverse[edge], 0.5 * (of_noise[edge] > p_values[edge])),
            driver: 1 - direct[edge] / crowding[edge],
            "chance": _CHANCE_SHARE,
        }
        smoothing = SMOOTHING + names[min(edge, key=roughness.__getitem__)]
        reasons[edge] = smoothing if is_doubtful[edge] else max(shares, key=shares.__getitem__)
    return Verdicts(significant, selected, reasons, unexplained)


def _judge_links(graph: _Graph) -> Verdicts:
    """The same for the links within a step, with the guards for crowds and paths."""
    crowding = graph.crowding(graph.link_p_values, graph.pairs)
    # Only the weakest side of a triangle can be explained by the other two.
    joined = _combine(graph.lagged, graph.lagged.T, graph.same_step)
    leaks = graph.leaks * (np.take_along_axis(joined, graph.middles, 1) > joined)
    by_path = np.maximum(leaks, leaks.T).clip(max=_MAX_LEAK) / np.maximum(graph.same_step, 1e-9)
    z, unexplained = _z(graph.link_p_values) / crowding, (1 - by_path).clip(0)
    selected = _select(_p_value(z), z, unexplained, graph.is_plain_link, graph.pairs, graph.fdr)

    reasons = np.full(selected.shape, "", object)
    for a, b in np.argwhere(graph.is_link & ~selected):
        # A common cause leaks alike in both directions, and rounding is not to choose between them.
        ends = (a, b) if leaks[a, b] >= (1 - 1e-6) * leaks[b, a] else (b, a)
        shares = {
            graph.describe_path(*ends): by_path[a, b],
            "a hidden driver": 1 - 1 / crowding[a, b],
            "chance": _CHANCE_SHARE,
        }
        reasons[a, b] = (
            max(shares, key=shares.__getitem__) if graph.is_plain_link[a, b] else "a shared effect"
        )
    return Verdicts(graph.is_link, selected, reasons, unexplained)


def _select(
    p_values: np.ndarray,
    z: np.ndarray,
    unexplained: np.ndarray,
    significant: np.ndarray,
    tested: np.ndarray,
    fdr: float,
) -> np.ndarray:
    """Test that a pair is stronger than its leak as well as than 0, by the larger of the two p-values."""
    beyond_leak = (_p_value(z * unexplained) + _p_value(z * (2 - unexplained))) / 2
    # Only significant pairs face the second test, so it is corrected for their number alone.
    beyond_leak *= significant.sum() / tested.sum()
    is_open = significant & (unexplained > 0)
    return q_values(np.where(is_open, np.maximum(p_values, beyond_leak), 1), tested) <= fdr


def _combine(*strengths: np.ndarray) -> np.ndarray:
    """Each explains its share of what the others leave."""
    return np.sqrt(1 - np.prod([1 - np.square(each) for each in strengths], 0))


def _z(p_values: np.ndarray) -> np.ndarray:
    from scipy.special import ndtri

    return -ndtri(p_values.clip(1e-300, 1) / 2)


def _p_value(z: np.ndarray) -> np.ndarray:
    from scipy.special import ndtr

    return 2 * ndtr(-z)

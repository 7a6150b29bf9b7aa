"""Finds the exact L-infinity distance to another class in a small ReLU network, as a mixed-integer linear program."""

import numpy as np
import torch
from scipy.optimize import Bounds, LinearConstraint, milp
from sklearn.datasets import load_digits
from torch import nn

_RADIUS_GROWTH = 1.5
_FIRST_RADIUS = 0.04


def digits_network() -> tuple[nn.Sequential, torch.Tensor, torch.Tensor]:
    """Train a network with two hidden layers on scikit-learn's digits. Return it with the test digits it gets right."""
    pixels, labels = load_digits(return_X_y=True)
    x, y = torch.from_numpy(pixels / 16).float(), torch.from_numpy(labels)
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(64, 16), nn.ReLU(), nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 10))
    optimiser = torch.optim.Adam(network.parameters(), lr=0.01)
    for _ in range(300):
        optimiser.zero_grad()
        nn.functional.cross_entropy(network(x[:1400]), y[:1400]).backward()
        optimiser.step()
    x, y = x[1400:], y[1400:]
    is_right = network(x).argmax(1) == y
    return network.eval(), x[is_right], y[is_right]


def distance_to_other_class(network: nn.Sequential, x: np.ndarray, label: int) -> float:
    """Return the radius of the smallest ball around `x` that holds a point of 0 to 1 with another class."""
    layers = [(layer.weight.detach().double().numpy(), layer.bias.detach().double().numpy()) for layer in network[::2]]
    rivals = [rival for rival in network(torch.from_numpy(x)).argsort(descending=True).tolist() if rival != label]
    # A small limit keeps the bounds of the neurons tight, and so the programs quick.
    limit = _FIRST_RADIUS
    distance = np.inf
    while np.isinf(distance):
        for rival in rivals:
            distance = min(distance, _distance_to_rival(layers, x, label, rival, min(limit, distance)))
        limit *= _RADIUS_GROWTH
    return distance


def _distance_to_rival(layers: list, x: np.ndarray, label: int, rival: int, limit: float) -> float:
    """Return the distance at which the rival's logit reaches the label's, or infinity if that is beyond `limit`."""
    # The variables are the radius, the input, and for each hidden layer its outputs and whether each is active.
    size = 1 + len(x) + 2 * sum(len(bias) for _, bias in layers[:-1])
    variables = np.eye(size)
    radius, values = variables[0], variables[1 : 1 + len(x)]
    low, high = np.maximum(x - limit, 0), np.minimum(x + limit, 1)
    lower, upper, is_binary = [[0], low], [[limit], high], [np.zeros(1 + len(x))]
    constraints = [LinearConstraint(values - radius, ub=x), LinearConstraint(values + radius, lb=x)]
    start = 1 + len(x)
    for weight, bias in layers[:-1]:
        count = len(bias)
        outputs, active = variables[start : start + count], variables[start + count : start + 2 * count]
        start += 2 * count
        centre, spread = weight @ (low + high) / 2 + bias, np.abs(weight) @ (high - low) / 2
        least, most = centre - spread, centre + spread
        excess = outputs - weight @ values
        constraints += [
            LinearConstraint(excess, lb=bias),
            LinearConstraint(excess - least[:, None] * active, ub=bias - least),
            LinearConstraint(outputs - most[:, None] * active, ub=0),
        ]
        values, low, high = outputs, np.maximum(least, 0), np.maximum(most, 0)
        lower += [low, least > 0]
        upper += [high, most > 0]
        is_binary += [np.zeros(count), np.ones(count)]
    weight, bias = layers[-1]
    constraints.append(LinearConstraint((weight[rival] - weight[label]) @ values, lb=bias[label] - bias[rival]))
    bounds = Bounds(np.concatenate(lower), np.concatenate(upper))
    solution = milp(radius, constraints=constraints, integrality=np.concatenate(is_binary), bounds=bounds)
    if solution.status not in (0, 2):  # The program is either solved or shown to be infeasible.
        raise RuntimeError(solution.message)
    return solution.fun if solution.success else np.inf

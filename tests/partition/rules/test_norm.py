import pytest
import torch
import torch.nn.functional as F

from tests.splitting import check_rule, ramp, weight


def draw(rng):
    x = ramp(rng.randint(1, 2), 6, *rng.choice([(7, 5), (2, 2), (3, 7, 5)]))
    return x, (weight(6), weight(6)) if rng.random() < 0.7 else (None, None)


def test_group_norm_is_exact(rng, grid):
    (x, affine), groups, flat = draw(rng), rng.choice([1, 2, 6]), rng.random() < 0.3
    outcome = check_rule(
        lambda x: F.group_norm((x * 2).flatten(2) if flat else x * 2, groups, *affine), x, grid=grid
    )
    assert (outcome.exchanges, outcome.stays_sharded) == (1, True)


def test_instance_norm_is_exact(rng, grid):
    x, affine = draw(rng)
    outcome = check_rule(lambda x: F.instance_norm(x * 2, None, None, *affine), x, grid=grid)
    assert (outcome.exchanges, outcome.stays_sharded) == (1, True)


@pytest.mark.parametrize("norm", [F.layer_norm, F.rms_norm])
def test_norms_over_the_last_dims_are_exact(rng, grid, norm):
    x = ramp(2, 3, 7, 5)
    shape = x.shape[rng.randint(1, 3) :]
    scale = weight(*shape)
    outcome = check_rule(lambda x: norm(x * 2, shape, scale), x, grid=grid)
    assert outcome.exchanges <= 1
    assert outcome.stays_sharded


@pytest.mark.parametrize("training", [False, True])
def test_batch_norm_and_its_running_statistics(training):
    ours, theirs = (torch.nn.BatchNorm2d(3).double().train(training) for _ in range(2))
    x = ramp(2, 3, 7, 5)
    outcome = check_rule(lambda x: ours(x * 2), x, grid=(2, 2))
    for _ in range(2):
        theirs(x * 2)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    assert outcome.exchanges == training

import pytest
import torch.nn.functional as F

from tests.splitting import check_rule, ramp


def draw(rng, count):
    kernel, stride = ([rng.randint(1, top) for _ in range(count)] for top in (4, 3))
    padding = [rng.randint(0, k // 2) for k in kernel]
    return ramp(1, 2, *(rng.randint(8, 13) for _ in range(count))), kernel, stride, padding


@pytest.mark.parametrize("count", [2, 3])
def test_any_max_pool_is_exact(rng, grid, count):
    x, *window = draw(rng, count)
    pool, dilation, ceil = getattr(F, f"max_pool{count}d"), rng.randint(1, 2), rng.random() < 0.5
    outcome = check_rule(lambda x: pool(x - 9, *window, dilation, ceil), x, grid=grid)
    assert outcome.exchanges <= 1


@pytest.mark.parametrize("count", [2, 3])
def test_any_average_pool_is_exact(rng, grid, count):
    x, *window = draw(rng, count)
    rest = rng.random() < 0.5, rng.random() < 0.5, rng.choice([None, None, None, 5])
    pool = getattr(F, f"avg_pool{count}d")
    outcome = check_rule(lambda x: pool(x.sin(), *window, *rest), x, grid=grid)
    assert outcome.exchanges <= 1
    assert outcome.stays_sharded


@pytest.mark.parametrize("kind", ["avg", "max"])
def test_any_adaptive_pool_is_exact(rng, grid, kind):
    count = rng.choice([2, 3])
    size = [rng.randint(2, 15) for _ in range(count)]
    pool = getattr(F, f"adaptive_{kind}_pool{count}d")
    outcome = check_rule(lambda x: pool(x.sin(), size), draw(rng, count)[0], grid=grid)
    assert outcome.exchanges <= 1
    assert outcome.stays_sharded

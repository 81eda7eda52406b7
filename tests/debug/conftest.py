import pytest
import torch

import fxvae
from tests.debug.chromium import chromium
from tests.models.faulty import Faulty, Net, blur, image


@pytest.fixture(scope="session")
def report():
    with torch.device("meta"):
        return fxvae.diff(Net(), torch.empty(1, 4, 20, 28), world_size=4, grid=(2, 2))


@pytest.fixture(scope="session")
def plain():
    with torch.device("meta"):
        x = torch.empty(1, 4, 20, 28)
        return fxvae.diff(Net(), x, world_size=4, grid=(2, 2), optimize=False)


@pytest.fixture(scope="session")
def two_plans():
    with torch.device("meta"):
        against = {"strided_conv": "halo", "optimize": False}
        return fxvae.diff(Net(), torch.empty(1, 4, 20, 28), world_size=2, against=against)


@pytest.fixture(scope="session")
def faulty():
    torch.manual_seed(0)
    return fxvae.diff(Faulty(blur), image(23, 29), world_size=6, grid=(2, 3), numeric=True)


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture
def show(browser, tmp_path):
    """Open a page from a file. It may log no error, and ask for nothing but itself."""
    page = browser.new_page(viewport={"width": 1440, "height": 900}, offline=True)
    page.set_default_timeout(20_000)
    path, errors, requests = tmp_path / "diff.html", [], []
    page.on("pageerror", errors.append)
    page.on("console", lambda message: errors.append(message.text))
    page.on("request", lambda request: requests.append(request.url))

    def open_page(html):
        path.write_text(html, "utf-8")
        page.goto(path.as_uri())
        return page

    yield open_page
    page.close()
    assert not errors
    assert {url.partition("#")[0] for url in requests} == {path.as_uri()}

import pytest


@pytest.fixture(autouse=True)
def eager(monkeypatch):
    monkeypatch.setenv("FXVAE_OPTIONS", '{"compiler": "eager", "timeout": 300}')

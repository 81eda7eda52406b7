"""Small models for the tests, by what they exercise. tests/zoo.py has the real architectures."""

"""The marker for the few tests that also run on the oldest supported PyTorch."""


def pytest_configure(config):
    config.addinivalue_line("markers", "every_torch: also runs on the oldest supported PyTorch")

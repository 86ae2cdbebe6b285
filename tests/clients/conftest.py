from tests.support.confined import ignore_collect as pytest_ignore_collect

__all__ = ["pytest_ignore_collect"]

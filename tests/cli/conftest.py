from tests.files.conftest import run

__all__ = ["run"]

import pytest

from tests.browser.site import Site, launch
from tests.support.confined import ignore_collect as pytest_ignore_collect

__all__ = ["pytest_ignore_collect"]


# Not for the session: Playwright keeps an event loop running, which would stop asyncio.run.
@pytest.fixture(scope="package")
def page():
    with launch() as browser:
        page = browser.new_page()
        page.set_default_timeout(120_000)  # for a loaded machine
        yield page


@pytest.fixture
def site(request, page, hub):
    """A site with nothing stored, on the stand-in hub. It uses the Cache API unless told not to."""
    site = Site(page, hub, getattr(request, "param", "cache"))
    yield site
    site.close()

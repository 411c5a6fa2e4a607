from tests.support.hub import store  # noqa: F401

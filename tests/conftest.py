import pytest

pytest.register_assert_rewrite("helpers")


@pytest.fixture
def fake():
    import fake_engine

    from smallfirst.engines import registry

    fake_engine.install()
    engine = fake_engine.FakeEngine
    engine.calls, engine.most_loaded, engine.fail_after = [], 0, None
    yield engine
    del registry.ENGINES["fake"]

import pytest

pytest.register_assert_rewrite("tests.training.support")


@pytest.fixture
def project(project):
    from tests.training.support import install_user_code

    return install_user_code(project)

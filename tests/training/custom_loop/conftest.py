from tests.harness.own_code import examples, train, train_linear  # noqa: F401

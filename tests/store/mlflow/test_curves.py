import pytest

from trainrelay.store.base import Point


@pytest.mark.parametrize("together", [True, False])
def test_names_that_mlflow_would_merge_keep_a_curve_each(use, name, together):
    store = use("shared sqlite")
    names = ["f1>0.5", "f1<0.5", "f1_0.5", "f1#0.5", "f1_gt_0.5", "x" * 300, "x" * 301, "acc@1"]
    for step, order in enumerate([names, names[::-1]]):
        run = store.open(name, "one")  # as a later attempt has it
        points = [Point(each, names.index(each), step, 0) for each in order]
        for batch in [points] if together else [[point] for point in points]:
            run.log(batch)
    run.log([Point("f1<0.5", 1, 7, 0)])

    with run.connection.to("read") as client:
        curves = {key: client.get_metric_history(run.run_id, key) for key in run.logged()}
    values = {key: {point.value for point in points} for key, points in curves.items()}
    assert sorted(values.values(), key=min) == [{number} for number in range(len(names))]
    assert (values["acc_1"], values["f1_lt_0.5"]) == ({7}, {1})
    assert [run.logged()[each] for each in names] == [1, 7, *[1] * 6]

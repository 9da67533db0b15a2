import re

from trainrelay.export import report_text


def test_the_page_of_a_file_that_passed_has_every_figure(ship):
    report = ship("Pooled", ("Rows", {"shape": [1, 4, 4]}), only="trace", max_rows=10).report
    page = report_text.markdown(report)
    number = r"[\d.e+-]+"
    for line in (
        "# onnx export of step 5: passed",
        r"\| provider \| CPUExecutionProvider \|",
        rf"\| file size \| {number} MB \|",
        r"\| rows checked \| 10, capped: the other rows were not checked \|",
        r"\| batch sizes \| 1, 2, 3, 7, 8, 17 \|",
        r"\| sizes checked \| batch 1 to 17 \|",
        *(rf"\| output_{index} \| {number} \| 0.0001 \|" for index in range(2)),
        *(rf"\| {name} \| {number} \| {number} \|" for name in ("loss", "latency at batch 1, ms")),
    ):
        assert re.search(f"^{line}$", page, re.MULTILINE), line


def test_the_page_of_a_refusal_says_where_and_what_to_try(ship):
    page = report_text.markdown(
        ship("SumPool", ("Rows", {"shape": [1, 4, 4]}), only="trace").report
    )
    assert page.startswith("# onnx export of step 5: refused")
    assert re.search(r"first diverges at models.py:\d+, in the result of avg_pool2d", page)
    assert "Write the operation where they first diverge in another way." in page


def test_a_rebuilt_model_that_scores_otherwise_than_in_training_is_pointed_out(ship):
    measured = ship("Linear", only="trace").report["metrics"]["pytorch"]
    assert ship("Linear", only="trace", metrics=measured).report["notes"] == []
    shipped = ship("Linear", only="trace", metrics=measured | {"accuracy": 0.99})
    assert re.search(r"accuracy is 0\.\d+ here and was 0.99 in training", shipped.text)


def test_users_text_stays_text_on_the_page(ship):
    report = ship("Linear", only="trace").report
    hostile = "a|b\n# <img src=x> [c](d) *e*"
    report["metrics"] = {side: {hostile: 1.0} for side in ("pytorch", "export")}
    report["notes"] = [hostile]
    report["refusals"] = [dict.fromkeys(["exporter", "problem", "diverges_at", "advice"], hostile)]
    outside_code = [
        x for x in report_text.markdown(report).splitlines() if not x.startswith("    ")
    ]
    assert not re.search(r"a\|b|<img|\[c\]|\*e", "\n".join(outside_code))

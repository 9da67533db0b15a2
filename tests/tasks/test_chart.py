from xml.etree import ElementTree

from trainrelay.tasks.chart import render_curves

SVG = "{http://www.w3.org/2000/svg}"


def test_the_best_step_is_marked_with_its_own_value_and_labels_fit_prefects_page():
    accuracy = [(step, 0.9983 if step == 401 else 0.995) for step in range(1, 1001)]
    curves = {"train/loss": [(1, 2.0), (1000, 1e-5)], "val/<a&b>": accuracy, "system/x": [(9, 5)]}
    picture = ElementTree.fromstring(render_curves(curves, best=401))

    texts = ["".join(each.itertext()) for each in picture.iter(f"{SVG}text")]
    assert {"val/<a&b>", "0.9983 at best step 401, last 0.995", "last 1.0e-05"} <= set(texts)
    marks = [each.get("d") for each in picture.iter(f"{SVG}path") if each.get("stroke-dasharray")]
    assert len(marks) == 3 and len(set(marks)) == 1
    assert float(picture.get("font-size")) * 580 / float(picture.get("width")) >= 12

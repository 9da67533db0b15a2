"""Promotion on evidence and `compare`, with real files, a real registry and real processes."""

import json
import re
import shutil
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from trainrelay.errors import UsageError
from trainrelay.registry.comparison.launch import compare
from trainrelay.runs.report import describe
from trainrelay.tasks.decision_page import comparison_markdown

pytestmark = [pytest.mark.xdist_group("registry"), pytest.mark.slow]

TEST = "data.test={target: 'shops:Shops', args: {seed: 1, new_shop: 60}}"
RULES = "promote.confidence=0.95", "promote.group_by=customer"


def test_the_test_set_decides_and_a_slice_of_it_declines(registry):
    shutil.copy(Path(__file__).with_name("shops.py"), registry.project.folder)
    first = registry.night("first", "poor", TEST, *RULES)
    assert first.promoted and first.as_json()["gain"] is None

    second = registry.night("second", "best", TEST, *RULES, "promote.slices={by: [class, shop]}")
    assert not second.promoted and "the gain is at least" in second.reason
    assert "where shop is ![x]" in second.reason and "(60 rows)" in second.reason
    run = describe(registry.project.run(f"{registry.name} second"))
    low, high = run["gain_interval"]
    assert run["rows"] == 400 and 0.2 < low < run["gain"] < high
    assert run["metrics"]["accuracy"] == 1 > second.figures["accuracy"]

    html = MarkdownIt("commonmark").enable("table").render(comparison_markdown(second))
    assert set(re.findall(r"<(\w+)", html)) == {
        "h1",
        "p",
        "table",
        "thead",
        "tbody",
        "tr",
        "th",
        "td",
    }
    assert f"an interval from {low:+.3g} to {high:+.3g}" in html
    assert "&lt;b&gt;`a`&lt;/b&gt;" in html and ", declines</td>" in html and "://" not in html
    assert html.count("customer: ") == 5

    tags = [registry.model.tags(version) for version in (1, 2)]
    found = compare(registry.name, "champion", "2")
    assert found.items() >= {"against": 1, "would_promote": False, **second.comparison}.items()
    assert compare(registry.name, "2", "1")["gain"] == -found["gain"]
    for a, problem in (("9", "no version 9"), ("staging", "no alias staging")):
        with pytest.raises(UsageError, match=problem):
            compare(registry.name, a, "2")
    shown = registry.project.cli("compare", registry.name, 1, 2, "--confidence", 0.99, "--json")
    assert json.loads(shown.out)["gain_interval"][0] < low
    assert [registry.model.tags(version) for version in (1, 2)] == tags
    assert registry.champion() == 1

    third = registry.night("third", "best", TEST, *RULES)
    assert third.promoted and third.comparison["gain_interval"] == [low, high]

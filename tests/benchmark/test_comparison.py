from html.parser import HTMLParser

import pytest

from goalagent import Criterion, EvaluationResult, InvalidValueError, Outcome, Price
from goalagent.benchmark import compare, run_benchmark
from tests.benchmark.sample import Model, bad, case, completing, good, pairs, write


def difference(cases, first, second):
    compared = compare([run_benchmark(cases, completing(ids)) for ids in (first, second)])
    return compared.pairs[0].false_completion_rate


def test_a_small_difference_is_noise_and_a_paired_one_is_not():
    assert difference(pairs(70), bad(5), bad(4)).within_noise
    better = difference(pairs(70), bad(38), bad(30))  # The two rates' own intervals overlap widely.
    assert (better.value, better.within_noise) == (pytest.approx(-8 / 70), False)


def test_a_difference_within_few_groups_is_noise():
    cases = [case(number, False, group=number // 10) for number in range(70)]
    assert difference(cases, bad(38), bad(30)).within_noise


def test_judges_that_always_agree_may_still_differ():
    same = difference(pairs(20), bad(3), bad(3))
    assert same.low < same.value == 0 < same.high


def test_only_the_same_cases_are_paired():
    edited = [case(0, True, condition="something else"), *pairs(3)[1:]]
    compared = compare([run_benchmark(cases, "says-so") for cases in (pairs(3), edited)])
    assert (compared.pairs[0].cases, compared.pairs[0].judge) == (5, "says-so #2")
    assert "not all hold the same cases" in repr(compared)
    with pytest.raises(InvalidValueError, match="no case in common"):
        compare([run_benchmark(cases, "says-so") for cases in (pairs(3)[:1], edited[:1])])


def test_cases_are_paired_after_their_file_is_renamed_and_sorted(tmp_path):
    cases = [each | {"id": None} for each in pairs(3) * 2]
    files = write(tmp_path / "old.jsonl", cases), write(tmp_path / "new.jsonl", cases[:0:-1])
    (pair,) = compare([run_benchmark(file, completing(good(2))) for file in files]).pairs
    assert (pair.cases, pair.recall.value) == (11, 0)


def test_the_choice_is_the_cheapest_whose_bounds_hold():
    prices = {"dear": Price(9, 9), "unpriced": None, "cheap": Price(1, 1)}
    judges = [*(Model(name=name, price=price) for name, price in prices.items()), "always-complete"]
    results = [run_benchmark(pairs(20), judge, cache=False) for judge in judges]
    assert compare(results, max_false_completion_rate=0.2, min_recall=0.8).choice == "cheap"
    strict = compare(results, max_false_completion_rate=0.02, min_recall=0.95)
    assert strict.choice is None
    assert [each["more_cases_needed"] for each in strict.to_dict()["judges"]] == [215, 215, 215, None]
    assert "163 that should not complete and 52 that should" in repr(strict)
    with pytest.raises(InvalidValueError, match="a share"):
        compare(results, min_recall=95)


def test_a_comparison_becomes_a_dataframe():
    pytest.importorskip("pandas")
    frame = compare([run_benchmark(pairs(4), completing(good(count))) for count in (4, 1)]).to_dataframe()
    assert list(frame.recall) == [1, 0.25]
    assert all(frame.recall_low < frame.recall)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


def test_a_report_shows_wrong_cases_as_text_and_fetches_nothing(tmp_path):
    def marked(word):
        return f'{word}"></pre></title><script>x()</script><img src=x onerror=x()>$body'

    def judge(evaluation):
        criterion = Criterion(marked("requirement"), quote=marked("quote"), met=True)
        return EvaluationResult(Outcome.COMPLETE, marked("reason"), criteria=(criterion,))

    evidence = {"observations": [{"tool": marked("tool"), "result": marked("result") + "\ud800"}]}
    wrong = case(0, False, evidence=evidence, **{key: marked(key) for key in ("id", "source", "condition")})
    results = run_benchmark([wrong, case(1, True, condition="rightly judged")], judge, name=marked("name"))
    for each in (results, compare([results, results])):
        each.save_report(tmp_path / "report.html")
        page = Page((tmp_path / "report.html").read_text(encoding="utf-8"))
        for word in ("id", "source", "condition", "tool", "result", "reason", "requirement", "quote", "name"):
            assert marked(word) in page.text
        assert "rightly judged" not in page.text
        assert {"svg", "table"} <= page.tags
        for parsed in (page, Page(each._repr_html_())):
            assert not parsed.tags & {"script", "img", "link"}
            assert not parsed.attributes & {"src", "href", "onerror"}

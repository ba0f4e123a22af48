import io
import sys
from html.parser import HTMLParser

import matplotlib
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from goalagent import Agent, MissingExtraError, Price, ScriptedModel, StoreError, ToolCall
from goalagent.integrations.notebook import LiveView, plot_run

matplotlib.use("agg")


def tree(text="part", **options):
    call = ToolCall("delegate_subgoal", {"objective": f"one {text}"})
    return Agent(ScriptedModel([call, text, text], **options), evaluator="none", store=":memory:")


def tags_of(html):
    parser, found = HTMLParser(), []
    parser.handle_starttag = lambda tag, attributes: found.append((tag, [name for name, _ in attributes]))
    parser.feed(html)
    return found


def shown(text):
    criterion = {"requirement": text, "about": "answer", "quote": text, "met": False}
    judge = ScriptedModel(lambda _: {"criteria": [criterion], "reason": text, "outcome": "blocked"})
    agent = Agent(ScriptedModel(lambda _: text), evaluator=judge, store=":memory:")
    return agent.pursue(text)._repr_html_() + tree(text).pursue(text, checks=lambda: True)._repr_html_()


@settings(max_examples=20)
@given(st.text("<>&\"'/=ab", min_size=1, max_size=20))
@example("<img src=x onerror=f()></div>")
def test_text_adds_no_markup(text):
    assert tags_of(shown(f"a {text}")) == tags_of(shown("a plain"))


def test_a_wide_tree_shows_what_needs_attention_and_counts_the_rest():
    agent = Agent(ScriptedModel(lambda request: request.messages[0].text), evaluator="none", store=":memory:")
    run = agent.map(range(100), "item {item}.", checks=lambda e: e.condition != "item 99.", max_attempts=1)
    html = run._repr_html_()
    assert "item 99." in html and "item 98." not in html and "and 70 more: 70 completed" in html


def test_the_rows_of_a_dataframe_add_up_to_the_run():
    run = tree(price=Price(1, 5)).pursue("whole", checks=lambda: True)
    frame = run.to_dataframe()
    assert frame[["depth", "condition", "status"]].values.tolist() == [
        [0, "whole", "completed"],
        [1, "one part", "completed"],
    ]
    assert frame.input_tokens.sum() == run.usage.input_tokens
    assert frame.cost_usd.sum() == pytest.approx(run.usage.cost)


def test_the_plot_has_each_call_and_each_ceiling():
    agent, view = tree(r"$\nonsense{$"), LiveView()
    run = agent.pursue("whole", checks=lambda: True, max_tokens=100, on_event=view)
    run = agent.resume(view.id, max_tokens=9000, on_event=view)
    figure = plot_run(run, agent.store, view=view)
    figure.savefig(io.BytesIO())
    spent, ceiling = (line for line in figure.axes[1].lines if not line.get_label().startswith("_"))
    totals = list(spent.get_ydata())
    assert (spent.get_label(), len(set(totals)), totals[-1]) == ("spent", 4, run.usage.tokens)
    assert list(ceiling.get_ydata()) == [100, 9000, 9000]
    assert [label.get_text() for label in figure.axes[0].get_yticklabels()] == ["whole", r"· one $\nonsense{$"]


def test_a_run_that_nobody_watched_is_plotted_from_the_store_and_says_so():
    agent = tree(price=Price(1, 5))
    run = agent.pursue("whole", checks=lambda: True, max_cost=0.02)
    axes = plot_run(run.id, agent.store).axes[1]
    assert axes.get_ylabel() == "US dollars" and "unwatched" in axes.lines[0].get_label()
    assert axes.lines[0].get_ydata()[-1] == pytest.approx(run.usage.cost)


def test_a_view_shows_that_its_call_has_raised(monkeypatch):
    drawn = []
    monkeypatch.setattr("IPython.display.display", lambda shown, **_: drawn.append(shown["text/plain"]))
    agent = Agent(ScriptedModel(lambda _: agent.store.close() or "done"), evaluator="none")
    with pytest.raises(StoreError):
        agent.pursue("whole", checks=lambda: True, on_event=LiveView())
    assert "interrupted" in drawn[-1]


def test_a_missing_extra_gives_the_command(monkeypatch):
    run = tree().pursue("whole", checks=lambda: True)
    for module in ("pandas", "matplotlib.pyplot", "IPython.display"):
        monkeypatch.setitem(sys.modules, module, None)
    for feature in (run.to_dataframe, LiveView, lambda: plot_run(run)):
        with pytest.raises(MissingExtraError, match=r"\.\[notebook\]"):
            feature()
    assert "whole" in run._repr_html_()

"""Naming schedules and webhooks."""

import pytest

SOURCE = """
@app.cron("@daily", name="nightly")
def nightly(): ...

app.webhook("billing")
"""


@pytest.mark.parametrize(
    ("option", "name", "typo"),
    [("--schedule", "nightly", "nihgtly"), ("--webhook", "billing", "biling")],
)
def test_a_misspelled_schedule_or_webhook_gets_a_warning(oxcart, project, option, name, typo):
    project.create(SOURCE)
    assert f"did you mean {name!r}?" in oxcart("pause", option, typo).stderr
    assert "Warning" not in oxcart("pause", option, name).stderr


def test_a_schedule_goes_by_the_last_part_of_its_name(oxcart, project):
    shop = project.create("@app.cron('@daily')\ndef nightly(): ...")
    assert shop.app.job(oxcart.json("schedules", "run", "nightly")["id"]).info().state == "queued"
    assert oxcart.json("pause", "--schedule", "nightly")["name"] == "shop.nightly"
    assert "paused (hold)" in oxcart("schedules").stdout


def test_a_pause_under_a_short_name_can_be_undone(oxcart, shop):
    shop.app.pause(task="add")
    assert oxcart.json("resume", "--task", "add")["was_paused"]

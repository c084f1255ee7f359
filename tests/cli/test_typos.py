import pytest

NO_APP = {"OXCART_APP": None}


@pytest.mark.parametrize(
    ("command", "url"),
    [
        ("status", "sqlite:///typo"),
        ("jobs list", "sqlite:///typo"),
        ("health", "sqlite:///typo"),
        ("dashboard --port 0", "sqlite:///typo"),
        ("pause --queue mail", "sqlite:///typo"),
        ("resume --queue mail", "sqlite:///typo"),
        ("top", "memory://?snapshot=typo"),
        ("status", "embedded-postgres://./typo"),
    ],
)
def test_looking_at_a_store_that_is_not_there_does_not_make_it(oxcart, project, command, url):
    line = oxcart.error(*command.split(), "--url", url, "--project", "shop", env=NO_APP)
    assert f"There is no store at {project.folder / 'typo'}." in line
    assert not list(project.folder.glob("typo*"))


def test_a_store_that_is_not_there_does_not_replace_a_backup(oxcart, project, shop):
    backup = project.folder / "backup.jsonl"
    backup.write_text("last night's")
    assert "There is no store" in oxcart.error("export", backup, "--yes")
    assert backup.read_text() == "last night's"


def test_an_export_does_not_overwrite_its_own_store(oxcart, shop):
    job = shop.add.enqueue(1)
    for file in ("jobs.db", "./jobs.db-wal"):
        assert "the store itself" in oxcart.error("export", file, "--yes")
    assert oxcart.json("jobs", "show", job.id)["state"] == "queued"


@pytest.mark.parametrize(
    ("command", "advice"),
    [
        ("jobs list --queue mial", "did you mean 'mail'?"),
        ("jobs cancel --task refsue", "did you mean 'shop.refuse'?"),
        ("resume --queue mial", "did you mean 'mail'?"),
    ],
)
def test_a_name_that_matches_nothing_gets_a_suggestion(oxcart, shop, command, advice):
    assert advice in oxcart(*command.split()).stderr


def test_a_project_with_nothing_in_the_store_is_doubted(oxcart, shop):
    shop.add.enqueue(1)
    for command in (["status"], ["jobs", "list"], ["export", "-"]):
        assert "Check --project" in oxcart(*command, "--project", "shpo", env=NO_APP).stderr
    assert oxcart("status", "--project", "shop", env=NO_APP).stderr == ""

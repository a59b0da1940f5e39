def test_it_counts_and_clears_only_the_plans(command, as_json, tmp_path, monkeypatch):
    monkeypatch.setenv("SNUGFIT_CACHE_DIR", str(tmp_path))
    assert as_json("cache") == {"folder": str(tmp_path / "plans"), "entries": 0, "bytes": 0, "on": False}
    monkeypatch.delenv("SNUGFIT_DISABLE_CACHE")
    as_json("plan nets.py:wide --budget 1MiB --device cpu")
    plan, advice = (tmp_path / "plans").iterdir()
    (own := plan.with_name("notes.json")).write_text("{}")
    assert as_json("cache")["bytes"] == plan.stat().st_size + advice.stat().st_size
    assert "holds 2 entries," in command("cache").output
    assert "holds 0 entries" in command("cache --clear").output and list(plan.parent.iterdir()) == [own]

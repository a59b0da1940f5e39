def test_it_counts_and_clears_only_the_plans(command, as_json, tmp_path, monkeypatch):
    monkeypatch.setenv("SNUGFIT_CACHE_DIR", str(tmp_path))
    assert as_json("cache") == {"folder": str(tmp_path / "plans"), "plans": 0, "bytes": 0, "on": False}
    monkeypatch.delenv("SNUGFIT_DISABLE_CACHE")
    as_json("plan nets.py:wide --budget 1MiB --device cpu")
    (entry,) = (tmp_path / "plans").iterdir()
    (own := entry.with_name("notes.json")).write_text("{}")
    assert as_json("cache")["bytes"] == entry.stat().st_size
    assert "holds 1 plan," in command("cache").output
    assert "holds 0 plans" in command("cache --clear").output and list(entry.parent.iterdir()) == [own]

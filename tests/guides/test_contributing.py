from guide_runner import run_page


def test_the_examples_for_contributors_work(tmp_path):
    *_, difference = run_page("CONTRIBUTING.md", tmp_path)
    assert "model.layers" in difference
